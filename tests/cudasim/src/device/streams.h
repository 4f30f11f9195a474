// Streams, and the order of work on them. Every function here needs `mutex` to be held.
#pragma once
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "device/clock.h"
#include "device/state.h"
#include "timing/timeline.h"

namespace sim {

struct Capture;
using Job = std::function<void()>;

struct Stream {
  int id = 0, device = 0, priority = 0;
  bool is_default = false;
  Clock clock;
  std::deque<Job> queue;  // the front one is running
  bool has_worker = false;
  std::shared_ptr<Capture> capture;  // set while the stream's work goes into a graph
  std::vector<Stream*> branches;     // where a graph that is launched here runs its side streams
  timing::Lane lane;
};

// A point on a stream, such as one recording of an event.
struct Mark {
  Clock clock;
  int stream = 0;
  bool done = false;
  double ms = 0;
  std::shared_ptr<timing::Moment> modelled = nullptr;  // in the timed mode

  double time_ms() const { return modelled ? modelled->ms : ms; }
};

// The work that the host knows to be finished. It comes before all that the host launches from now on.
inline Clock& seen_by_host = immortal<Clock>();

Stream& new_stream(int device, int priority);
Stream& stream_of(cudaStream_t handle, int device = current_device);

// Begins an operation. The accesses that follow belong to it.
void tick(Stream& stream);

// A quick job runs with `mutex` held, at once if the stream is idle.
void enqueue_quick(Stream& stream, Job job);
// A blocking job runs on the stream's own thread, without `mutex`.
void enqueue_blocking(Stream& stream, Job job);

std::shared_ptr<Mark> record(Stream& stream);
void wait(Stream& stream, const std::shared_ptr<Mark>& mark);

// Waits for the stream to be idle, and orders nothing: the simulated program has not synchronized.
void drain(Lock& lock, Stream& stream);
void drain_device(Lock& lock, int device);

// These order what the host launches next after what it waited for. A broken device ends every wait.
void synchronize(Lock& lock, Stream& stream);
void synchronize(Lock& lock, const Mark& mark);
void synchronize_device(Lock& lock);
bool query(Stream& stream);
bool query(const Mark& mark);

}  // namespace sim
