// The calls that python/cudasim_kernels/library.py declares.
#include "device/capture.h"
#include "nccl/communicator.h"
#include "nccl/history.h"

using namespace sim;

// A stand-in kernel runs on the host's thread, so the work before it on its stream must have finished.
static void begin_stand_in(Lock& lock, Stream& stream) {
  drain(lock, stream);
  tick(stream);
}

extern "C" {

cudaError_t simBeginKernel(cudaStream_t handle, int device) {
  Lock lock(mutex);
  ++counters[KERNELS];
  begin_stand_in(lock, stream_of(handle, device));
  return sticky_error;
}

void simTouch(cudaStream_t handle, int device, const Region* region, const char* what) {
  Lock lock(mutex);
  Stream& stream = stream_of(handle, device);
  if (stream.is_default && region->writes) counters[DEFAULT_WRITES] += region->bytes;
  touch(stream, *region, what);
}

bool simIsCapturing(cudaStream_t handle, int device) {
  Lock lock(mutex);
  return stream_of(handle, device).capture != nullptr;
}

// Adds a stand-in kernel to the stream's capture. Each replay calls `run`, which takes the GIL.
cudaError_t simCaptureKernel(cudaStream_t handle, int device, const Region* first, size_t count,
                             const char* what, void (*run)()) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle, device);
  if (!stream.capture) return cudaErrorIllegalState;
  ++counters[KERNELS];
  std::vector<Region> regions(first, first + count);
  return capture_node(stream, what, regions, [=, name = std::string(what)](Lock& held, Stream& lane) {
    begin_stand_in(held, lane);
    for (const Region& region : regions) touch(lane, region, name.c_str());
    held.unlock();
    run();
    held.lock();
  });
}

void simFault(const char* message) { fault(message); }

const char* simTakeFault() {
  static thread_local std::string message;
  message = take_fault();
  return message.c_str();
}

void simBreakDevice() {
  Lock lock(mutex);
  sticky_error = cudaErrorAssert;
  changed.notify_all();
}

uint64_t simCounter(int which) { return counters[which]; }

size_t simHistoryCapacity() { return nccl::History::CAPACITY; }

size_t simReadHistory(nccl::Called* out) {
  Lock lock(mutex);
  return nccl::history.read(out);
}

void simClearHistory() {
  Lock lock(mutex);
  nccl::history.clear();
}

// Fills `out` with the fields of Python's `Communicator`, in order. Returns false past the last one.
bool simReadCommunicator(size_t index, int* out) {
  Lock lock(mutex);
  if (index >= nccl::communicators.size()) return false;
  const nccl::Communicator& comm = *nccl::communicators[index];
  const nccl::Config& config = comm.config;
  for (int value : {comm.rank, comm.size, config.min_ctas, config.max_ctas, config.cga_cluster_size,
                    config.blocking, config.split_share})
    *out++ = value;
  return true;
}

}  // extern "C"
