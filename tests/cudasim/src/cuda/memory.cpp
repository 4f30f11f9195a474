// The runtime's calls that allocate, copy and fill memory.
#include <cstring>

#include "device/capture.h"

using namespace sim;

constexpr double PCIE_BYTES_PER_US = 20e3;

static cudaError_t allocate_for(const char* call, void** start, size_t bytes, int owner) {
  Lock lock(mutex);
  if (auto error = check_unsafe_call(call)) return error;
  *start = bytes && bytes < DEVICE_BYTES ? allocate(bytes, owner) : nullptr;
  return *start || !bytes ? cudaSuccess : cudaErrorMemoryAllocation;
}

static cudaError_t release_for(const char* call, void* start) {
  Lock lock(mutex);
  if (auto error = check_unsafe_call(call)) return error;
  if (!start) return cudaSuccess;
  synchronize_device(lock);
  if (!sticky_error) release(start);
  return sticky_error;
}

static void issue_copy(Lock& lock, Stream& stream, void* to, const void* from, size_t bytes) {
  tick(stream);
  touch(stream, {from, bytes, false}, "a memcpy");
  touch(stream, {to, bytes, true}, "a memcpy");
  int source = owner_of(from), target = owner_of(to);
  if (bool on_device = source >= 0 && target >= 0; is_timed())
    timing::launch(lock, stream.lane, on_device ? timing::memory_us(2.0 * bytes) : bytes / PCIE_BYTES_PER_US);
  // The host may reuse pageable memory as soon as the call returns, so such a copy cannot wait in the queue.
  if (source == PAGEABLE || target == PAGEABLE) drain(lock, stream);
  // Even with kernels skipped, the host's data and small tensors must arrive: torch takes decisions on them.
  if (sticky_error || (skips_kernels() && bytes >= 1024 && source >= 0 && target >= 0)) return;
  enqueue_quick(stream, [=] { memmove(to, from, bytes); });
}

static void issue_fill(Stream& stream, void* to, int value, size_t bytes) {
  tick(stream);
  touch(stream, {to, bytes, true}, "a memset");
  if (!skips_kernels()) enqueue_quick(stream, [=] { memset(to, value, bytes); });
}

extern "C" {

cudaError_t cudaMalloc(void** start, size_t bytes) {
  make_context();
  return allocate_for(__func__, start, bytes, current_device);
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return allocate_for(__func__, start, bytes, PINNED);
}

cudaError_t cudaFree(void* start) { return release_for(__func__, start); }
cudaError_t cudaFreeHost(void* start) { return release_for(__func__, start); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* address) {
  Lock lock(mutex);
  int owner = owner_of(address);
  *about = {};
  about->device = owner;
  about->type = cudaMemoryTypeDevice;
  if (owner == PINNED) about->type = cudaMemoryTypeHost;
  if (owner == PAGEABLE) about->type = cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  Lock lock(mutex);
  if (auto error = check_unsafe_call(__func__)) return error;
  ++counters[KERNELS];
  issue_copy(lock, stream_of(nullptr), to, from, bytes);
  synchronize(lock, stream_of(nullptr));
  return sticky_error;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  ++counters[KERNELS];
  if (stream.capture) {
    Issue issue = [=](Lock& held, Stream& lane) { issue_copy(held, lane, to, from, bytes); };
    return capture_node(stream, "memcpy", {{from, bytes, false}, {to, bytes, true}}, issue);
  }
  issue_copy(lock, stream, to, from, bytes);
  if (owner_of(to) == PAGEABLE) synchronize(lock, stream);  // CUDA too makes the host wait for such a copy
  return sticky_error;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  ++counters[KERNELS];
  if (stream.capture) {
    Issue issue = [=](Lock&, Stream& lane) { issue_fill(lane, to, value, bytes); };
    return capture_node(stream, "memset", {{to, bytes, true}}, issue);
  }
  if (is_timed()) timing::launch(lock, stream.lane, timing::memory_us(bytes));
  issue_fill(stream, to, value, bytes);
  return cudaSuccess;
}

}  // extern "C"
