// What the whole process shares: one lock, the settings, the counters and the faults.
#pragma once
#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>

namespace sim {

// Workers and torch's own threads outlive static destructors, so shared objects are never destroyed.
template <class T>
T& immortal() {
  return *new T();
}

// `mutex` guards all streams, memory and graphs. `changed` tells waiters that a job came or finished.
using Lock = std::unique_lock<std::mutex>;
inline std::mutex& mutex = immortal<std::mutex>();
inline std::condition_variable& changed = immortal<std::condition_variable>();

// `counters()` in Python lists these in the same order.
enum Counter {
  KERNELS, COLLECTIVES, EVENTS, HOST_SYNCS, COMMUNICATORS, REPLAYS, DEFAULT_WRITES, BYTES_SENT, COUNTERS
};
inline std::atomic<uint64_t> counters[COUNTERS];

constexpr size_t DEVICE_BYTES = size_t(80) << 30;
inline thread_local int current_device = 0;
inline std::atomic<uint64_t> devices_in_use;  // one bit for each device that has a context

// Most calls make a context on the thread's current device, which is device 0 until the thread sets another.
inline void make_context() { devices_in_use |= uint64_t(1) << current_device; }

// What every call that uses the device returns, once a test has broken it.
inline std::atomic<cudaError_t> sticky_error = cudaSuccess;

double setting(const char* variable, double otherwise);
bool is_timed();
bool skips_kernels();
int device_count();
double lag_ms();
bool has_network();
double now_ms();

// Prints a line on stderr, to explain an error code that says too little.
void explain(const std::string& message);

// A fault is a mistake that CUDA would not report, such as a race. The first one is printed at once, and
// kept until Python takes it and raises it.
void fault(const std::string& message);
std::string take_fault();

}  // namespace sim
