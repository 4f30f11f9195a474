// The timed mode: when each piece of work on a modelled GPU ends. Every function here needs `mutex` to be held.
// Moments are ms of the machine's monotonic clock, which all ranks share. Durations are modelled microseconds.
#pragma once
#include <deque>
#include <memory>

#include "device/state.h"

namespace sim::timing {

constexpr double LAUNCH_US = 2;

// When a stream gets to a point. That is unknown while it is behind a collective that a rank has yet to launch.
struct Moment {
  bool known = false;
  double ms = 0;
};

// In shared memory: when one rank's stream came to each of its latest collectives.
struct Arrivals {
  static constexpr int KEPT = 4;
  std::atomic<uint64_t> count;
  double ms[KEPT];
};

// One rank's end of a communicator.
struct Party {
  int rank = 0, size = 0;
  Arrivals* ranks = nullptr;
  uint64_t finished = 0;
  std::shared_ptr<Moment> last;  // NCCL runs a communicator's calls in order, whatever their streams
};

struct Item {
  enum { KERNEL, COLLECTIVE, RECORD, WAIT } kind;
  double issued = 0, ms = 0, wire_ms = 0;
  std::shared_ptr<Moment> moment = nullptr;
  Party* party = nullptr;
};

// The timed side of a stream.
struct Lane {
  bool is_default = false, is_listed = false;
  double free_at = 0;
  std::deque<Item> unplaced;
  std::deque<std::shared_ptr<Moment>> launches;
};

// What one collective puts on the link.
struct Traffic {
  double bytes;            // the more of what this rank sends and what it receives
  int phases = 1;          // an all-reduce has two, and each pays half the latency
  bool in_switch = false;  // an NVSwitch could do its arithmetic
};

// The kernels that this thread has launched, and the lane of the last.
inline thread_local uint64_t kernels_launched = 0;
inline thread_local Lane* last_lane = nullptr;

double memory_us(double bytes);
double arithmetic_us(double flops);

void launch(Lock& lock, Lane& lane, double us);
void launch_kernel(Lock& lock, Lane& lane);  // whose op is charged afterwards, with `extend`
void extend(Lane& lane, double us);
void transfer(Lane& lane, Party& party, Traffic traffic);

std::shared_ptr<Moment> record(Lane& lane);
void wait(Lane& lane, std::shared_ptr<Moment> moment);
bool has_passed(const Moment& moment);
void wait_on_host(Lock& lock, std::shared_ptr<Moment> moment);

}  // namespace sim::timing
