// Moves bytes between the ranks of a communicator.
#pragma once
#include "nccl/communicator.h"

namespace sim::nccl {

// What both ends of a message must agree on, besides its size.
struct Signature {
  char call[16];
  Type type;
  Op op = NO_OP;
};

struct Message {
  int peer;
  const void* data;
  size_t bytes;
};
using Messages = std::vector<Message>;

// A message for each rank: all of the same bytes, or each of the next `bytes` in `data`.
Messages same_for_each(const Communicator& comm, const void* data, size_t bytes);
Messages part_for_each(const Communicator& comm, const void* data, size_t bytes);

// Blocks until all have moved. As with NCCL, a peer that never comes is awaited until the communicator is
// aborted. A peer that made another call is a fault.
void exchange(Communicator& comm, const Signature& signature, const Messages& sends,
              const Messages& receives);

}  // namespace sim::nccl
