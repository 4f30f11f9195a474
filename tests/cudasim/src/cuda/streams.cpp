// The runtime's calls that make streams and wait for them.
#include "device/capture.h"

using namespace sim;

extern "C" {

// Every stream is non-blocking, as torch's are: none is ordered with the default stream.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  Lock lock(mutex);
  *handle = reinterpret_cast<cudaStream_t>(&new_stream(current_device, priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }

// The stream is kept, since clocks refer to it.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  Lock lock(mutex);
  *priority = stream_of(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_host_use(stream, __func__)) return error;
  synchronize(lock, stream);
  return sticky_error;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (auto error = check_host_use(stream, __func__)) return error;
  return query(stream) ? cudaSuccess : cudaErrorNotReady;
}

}  // extern "C"
