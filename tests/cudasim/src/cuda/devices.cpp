// The calls of the runtime and the driver that describe and choose a device.
#include <dlfcn.h>

#include <cstring>

#include "device/capture.h"

using namespace sim;

static cudaError_t unsupported_driver_call() { return cudaErrorNotSupported; }

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return cudaErrorInvalidDevice;
  current_device = device;
  make_context();
  return cudaSuccess;
}

// The figures are those of an H100, so that torch picks the launch shapes that it would pick there.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* about, int device) {
  *about = {};
  strcpy(about->name, "cudasim (not a GPU)");
  about->major = 9;
  about->pciBusID = about->uuid.bytes[0] = device;
  about->totalGlobalMem = DEVICE_BYTES;
  about->l2CacheSize = 50 << 20;
  about->unifiedAddressing = 1;
  about->multiProcessorCount = 132;
  about->warpSize = 32;
  about->maxThreadsPerBlock = about->maxThreadsDim[0] = about->maxThreadsDim[1] = 1024;
  about->maxThreadsDim[2] = 64;
  about->maxGridSize[0] = INT32_MAX;
  about->maxGridSize[1] = about->maxGridSize[2] = 65535;
  about->maxThreadsPerMultiProcessor = 2048;
  about->maxBlocksPerMultiProcessor = 32;
  about->sharedMemPerBlock = 48 << 10;
  about->sharedMemPerBlockOptin = about->sharedMemPerMultiprocessor = 227 << 10;
  about->regsPerBlock = about->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceSynchronize() {
  make_context();
  Lock lock(mutex);
  if (auto error = check_host_use_of_device(__func__)) return error;
  synchronize_device(lock);
  return sticky_error;
}

// This library takes the driver's name, libcuda.so.1, so the driver's calls are looked up in it too.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported_driver_call);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = devices_in_use >> device & 1;
  return cudaSuccess;
}

// Callers ask only whether there is a context, so any address will do.
int cuCtxGetCurrent(void** context) {
  *context = &devices_in_use;
  return cudaSuccess;
}

}  // extern "C"
