#include "device/state.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace sim {

static auto& first_fault = immortal<std::string>();
static auto& fault_mutex = immortal<std::mutex>();

double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

bool is_timed() {
  static bool timed = setting("CUDASIM_TIMED", 0);
  return timed;
}

bool skips_kernels() {
  static bool skips = is_timed() || setting("CUDASIM_SKIP_KERNELS", 0);
  return skips;
}

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return setting("CUDASIM_DEVICES", 4);
  if (!*visible || *visible == '-') return 0;
  return 1 + std::count(visible, visible + strlen(visible), ',');
}

double lag_ms() {
  static double lag = is_timed() ? 0 : setting("CUDASIM_LAG_MS", 20);
  return lag;
}

bool has_network() { return setting("CUDASIM_NETWORK", 0); }

double now_ms() {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

void explain(const std::string& message) { fprintf(stderr, "cudasim: %s\n", message.c_str()); }

void fault(const std::string& message) {
  Lock lock(fault_mutex);
  if (!first_fault.empty()) return;
  first_fault = message;
  explain(message);
}

std::string take_fault() {
  Lock lock(fault_mutex);
  return std::exchange(first_fault, "");
}

}  // namespace sim
