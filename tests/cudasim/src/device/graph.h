// A graph, and its replay. Every function here needs `mutex` to be held.
#pragma once
#include "device/memory.h"

namespace sim {

// Puts one operation on a stream, as the call that was captured would have done.
using Issue = std::function<void(Lock&, Stream&)>;

struct Node {
  std::string what;
  std::vector<Region> regions;  // in memory that CUDA allocated, which must outlive the graph
  Issue issue;
  size_t lane;                // which of the capture's streams it came from; 0 is the one that began it
  std::vector<size_t> after;  // the nodes that it depends on, all of them earlier ones
};

struct Graph {
  std::vector<Node> nodes;
  size_t lanes = 1;
  std::vector<std::shared_ptr<void>> user_objects;  // their destructors must run without `mutex`
  std::shared_ptr<Mark> last_replay;
};

// Issues the nodes again, on the same addresses, so the race check sees them as it sees any other work.
// To the other work on `stream`, the whole replay is one operation.
cudaError_t replay(Lock& lock, Graph& graph, Stream& stream);

}  // namespace sim
