// The launches of torch's compiled kernels, none of which can run here. With kernels skipped they are
// counted. Otherwise a launch means that Python has no stand-in for some op, and is a fault.
#include <cxxabi.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "device/capture.h"

using namespace sim;

struct CallConfiguration {
  dim3 grid, block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

static thread_local CallConfiguration pushed_configuration;

// A launch with <<<...>>> has no result, so torch asks cudaGetLastError. It checks other calls directly.
static thread_local cudaError_t last_launch_error = cudaSuccess;

// Libraries register their kernels as they load, which may be before this one's statics are made.
static auto& kernel_names() {
  static auto& names = immortal<std::unordered_map<const void*, const char*>>();
  return names;
}

static std::string demangle(const char* mangled) {
  char* plain = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = plain ? plain : mangled;
  free(plain);
  return name;
}

static cudaError_t launch_skipped(cudaStream_t handle) {
  if (!any_capture && !is_timed()) return cudaSuccess;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture) return capture_node(stream, "kernel", {}, [](Lock&, Stream&) {});
  if (is_timed()) timing::launch_kernel(lock, stream.lane);
  return cudaSuccess;
}

// This is torch.cuda._sleep, at a billion cycles a second.
static cudaError_t launch_sleep(int64_t cycles, cudaStream_t handle) {
  Issue issue = [=](Lock&, Stream& stream) { enqueue_blocking(stream, [=] { usleep(cycles / 1000); }); };
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture) return capture_node(stream, "sleep", {}, issue);
  issue(lock, stream);
  return cudaSuccess;
}

static cudaError_t launch_kernel(const void* kernel, void** arguments, cudaStream_t handle) {
  if (sticky_error) return sticky_error;
  ++counters[KERNELS];
  if (skips_kernels()) return launch_skipped(handle);
  auto found = kernel_names().find(kernel);
  const char* name = found == kernel_names().end() ? "an unknown kernel" : found->second;
  if (strstr(name, "spin_kernel")) return launch_sleep(*static_cast<int64_t*>(arguments[0]), handle);
  fault("there is no stand-in for the op that launched " + demangle(name).substr(0, 300));
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  cudaError_t error = launch_kernel(kernel, arguments, stream);
  if (error) last_launch_error = error;
  return error;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, how->gridDim, how->blockDim, arguments, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaGetLastError() { return std::exchange(last_launch_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_launch_error; }

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* about, const void*) {
  *about = {};
  about->maxThreadsPerBlock = 1024;
  about->ptxVersion = about->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, bytes);
}

// The code that nvcc generates calls the rest.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_configuration = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_configuration.grid;
  *block = pushed_configuration.block;
  *shared_bytes = pushed_configuration.shared_bytes;
  *stream = pushed_configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
