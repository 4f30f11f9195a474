#include "device/streams.h"

#include <map>
#include <thread>
#include <utility>

namespace sim {

static auto& streams = immortal<std::vector<Stream*>>();
static auto& default_streams = immortal<std::map<int, Stream*>>();

Stream& new_stream(int device, int priority) {
  auto* stream = new Stream;
  stream->id = streams.size();
  stream->device = device;
  stream->priority = priority;
  streams.push_back(stream);
  return *stream;
}

Stream& stream_of(cudaStream_t handle, int device) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
    return *reinterpret_cast<Stream*>(handle);
  Stream*& stream = default_streams[device];
  if (!stream) {
    stream = &new_stream(device, 0);
    stream->is_default = stream->lane.is_default = true;
  }
  return *stream;
}

void tick(Stream& stream) {
  stream.clock.merge(seen_by_host);
  stream.clock.advance(stream.id);
}

static void work(Stream* stream) {
  Lock lock(mutex);
  while (changed.wait_for(lock, std::chrono::milliseconds(200), [&] { return !stream->queue.empty(); })) {
    Job job = std::move(stream->queue.front());
    lock.unlock();
    job();
    lock.lock();
    stream->queue.pop_front();
    changed.notify_all();
  }
  stream->has_worker = false;  // an idle stream has no thread, so a count of threads shows a program's leaks
}

void enqueue_blocking(Stream& stream, Job job) {
  stream.queue.push_back(std::move(job));
  if (!std::exchange(stream.has_worker, true)) std::thread(work, &stream).detach();
  changed.notify_all();
}

void enqueue_quick(Stream& stream, Job job) {
  if (stream.queue.empty()) return job();
  enqueue_blocking(stream, [job = std::move(job)] {
    Lock lock(mutex);
    job();
  });
}

std::shared_ptr<Mark> record(Stream& stream) {
  tick(stream);
  auto mark = std::make_shared<Mark>(Mark{stream.clock, stream.id});
  if (is_timed()) mark->modelled = timing::record(stream.lane);
  enqueue_quick(stream, [mark] {
    mark->done = true;
    mark->ms = now_ms();
  });
  return mark;
}

void wait(Stream& stream, const std::shared_ptr<Mark>& mark) {
  stream.clock.merge(mark->clock);
  if (mark->modelled) timing::wait(stream.lane, mark->modelled);
  if (mark->done) return;
  enqueue_blocking(stream, [mark] {
    Lock lock(mutex);
    changed.wait(lock, [&] { return mark->done; });
  });
}

void drain(Lock& lock, Stream& stream) {
  changed.wait(lock, [&] { return stream.queue.empty() || sticky_error; });
}

void drain_device(Lock& lock, int device) {
  for (size_t index = 0; index < streams.size(); ++index)
    if (streams[index]->device == device) drain(lock, *streams[index]);
}

static void finish(Lock& lock, Stream& stream) {
  drain(lock, stream);
  if (is_timed()) timing::wait_on_host(lock, timing::record(stream.lane));
  seen_by_host.merge(stream.clock);
}

void synchronize(Lock& lock, Stream& stream) {
  ++counters[HOST_SYNCS];
  finish(lock, stream);
}

void synchronize(Lock& lock, const Mark& mark) {
  ++counters[HOST_SYNCS];
  changed.wait(lock, [&] { return mark.done || sticky_error; });
  if (mark.modelled) timing::wait_on_host(lock, mark.modelled);
  seen_by_host.merge(mark.clock);
}

void synchronize_device(Lock& lock) {
  ++counters[HOST_SYNCS];
  // Another thread may add a stream while this one waits, so the loop cannot hold an iterator.
  for (size_t index = 0; index < streams.size(); ++index)
    if (streams[index]->device == current_device) finish(lock, *streams[index]);
}

bool query(Stream& stream) {
  if (!stream.queue.empty() || (is_timed() && !has_passed(*timing::record(stream.lane)))) return false;
  seen_by_host.merge(stream.clock);
  return true;
}

// The host learns of finished work only after a lag, as if the device ran behind it.
bool query(const Mark& mark) {
  if (!mark.done || (mark.modelled && !has_passed(*mark.modelled))) return false;
  bool known = seen_by_host.at(mark.stream) >= mark.clock.at(mark.stream);
  if (!known && now_ms() < mark.ms + lag_ms()) return false;
  seen_by_host.merge(mark.clock);
  return true;
}

}  // namespace sim
