// The runtime's calls on events.
#include "device/capture.h"

using namespace sim;

// A cudaEvent_t points to this. Its last recording is `captured` if that is set, and `mark` otherwise.
struct CUevent_st {
  std::shared_ptr<Mark> mark;
  std::unique_ptr<CapturedMark> captured;
  bool external = false;  // a node of a graph refers to it, so it is never deleted
};

static void record_event(cudaEvent_t event, Stream& stream) {
  event->mark = record(stream);
  event->captured = nullptr;
}

static cudaError_t check_event(cudaEvent_t event, const char* call) {
  return event->captured ? check_host_use(*event->captured, call) : check_unsafe_call(call);
}

extern "C" {

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  if (sticky_error) return sticky_error;
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock(mutex);
  if (!event->external) delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  ++counters[EVENTS];
  if (!stream.capture) {
    record_event(event, stream);
    return cudaSuccess;
  }
  if (!(flags & cudaEventRecordExternal)) return capture_mark(stream, event->captured);
  event->external = true;
  return capture_node(stream, "event record", {}, [=](Lock&, Stream& lane) { record_event(event, lane); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return cudaEventRecordWithFlags(event, handle, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture && (flags & cudaEventWaitExternal)) {
    event->external = true;
    return capture_node(stream, "event wait", {}, [=](Lock&, Stream& lane) {
      if (event->mark) wait(lane, event->mark);
    });
  }
  if (event->captured) return wait(stream, *event->captured);
  if (!event->mark) return cudaSuccess;
  if (stream.capture)
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "a wait on uncaptured work");
  wait(stream, event->mark);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  make_context();
  Lock lock(mutex);
  if (auto error = check_event(event, __func__)) return error;
  return !event->mark || query(*event->mark) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  make_context();
  Lock lock(mutex);
  if (auto error = check_event(event, __func__)) return error;
  // The copy keeps the mark alive if another thread records the event again during the wait.
  if (std::shared_ptr<Mark> mark = event->mark) synchronize(lock, *mark);
  return sticky_error;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  Lock lock(mutex);
  if (auto error = check_event(start->captured ? start : end, __func__)) return error;
  if (!start->mark || !end->mark) return cudaErrorInvalidResourceHandle;
  if (!query(*start->mark) || !query(*end->mark)) return cudaErrorNotReady;
  *ms = end->mark->time_ms() - start->mark->time_ms();
  return cudaSuccess;
}

}  // extern "C"
