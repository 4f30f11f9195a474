// A communicator joins processes of one machine through shared memory.
#pragma once
#include "device/streams.h"
#include "nccl/types.h"

namespace sim::nccl {

// A queue of bytes from one rank to another.
struct Ring {
  static constexpr size_t BYTES = 256 << 10;
  std::atomic<size_t> written, read;
  std::atomic<pid_t> writer;
  char data[BYTES];
};

// It is never freed, since a job or a graph may still refer to it.
struct Communicator {
  UniqueId id{};
  Config config;
  int rank = 0, size = 0, device = 0;
  int index = 0;  // its place in `communicators`
  int splits = 0;
  Ring* rings = nullptr;  // one for each ordered pair of ranks
  std::atomic<bool> aborted = false;
  std::atomic<int> captured_calls = 0;  // in graphs that still exist
  std::shared_ptr<Mark> last_call;  // NCCL runs a communicator's calls in order, whatever their streams
  timing::Party party;

  Ring& ring(int from, int to) { return rings[from * size + to]; }
};

// All that this process has made, under `mutex`.
inline auto& communicators = immortal<std::vector<Communicator*>>();

}  // namespace sim::nccl
