#include "nccl/exchange.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace sim::nccl {

// It goes before the data of each message.
struct Header {
  Signature signature;
  size_t bytes;
};

// A message on its way. `moved` counts the header's bytes too.
struct Transfer {
  Message message;
  Header header;
  size_t moved = 0;

  bool has_header() const { return moved >= sizeof header; }
  bool done() const { return moved == sizeof header + message.bytes; }
};

// All that goes through one ring, in order.
struct Channel {
  Ring& ring;
  bool sending;
  std::deque<Transfer> transfers;
};

Messages same_for_each(const Communicator& comm, const void* data, size_t bytes) {
  Messages messages;
  for (int peer = 0; peer < comm.size; ++peer) messages.push_back({peer, data, bytes});
  return messages;
}

Messages part_for_each(const Communicator& comm, const void* data, size_t bytes) {
  Messages messages;
  for (int peer = 0; peer < comm.size; ++peer)
    messages.push_back({peer, static_cast<const char*>(data) + peer * bytes, bytes});
  return messages;
}

// Moves as much of `bytes` as the ring allows in one piece, and returns how much that was.
static size_t move_piece(Ring& ring, bool sending, char* mine, size_t bytes) {
  std::atomic<size_t>& position = sending ? ring.written : ring.read;
  size_t offset = position % Ring::BYTES, filled = ring.written - ring.read;
  bytes = std::min({bytes, sending ? Ring::BYTES - filled : filled, Ring::BYTES - offset});
  if (sending) {
    memcpy(ring.data + offset, mine, bytes);
  } else {
    memcpy(mine, ring.data + offset, bytes);
  }
  position += bytes;
  return bytes;
}

// Moves a piece of the channel's first transfer, and says whether it could.
static bool advance(Channel& channel) {
  Transfer& transfer = channel.transfers.front();
  char* part = reinterpret_cast<char*>(&transfer.header);
  size_t part_bytes = sizeof(Header), offset = transfer.moved;
  if (transfer.has_header()) {
    part = static_cast<char*>(const_cast<void*>(transfer.message.data));
    part_bytes = transfer.message.bytes;
    offset -= sizeof(Header);
  }
  size_t moved = move_piece(channel.ring, channel.sending, part + offset, part_bytes - offset);
  transfer.moved += moved;
  return moved > 0;
}

// Checks the header of a transfer against this rank's own call.
static bool agrees(const Signature& ours, const Transfer& transfer) {
  const auto& [theirs, bytes] = transfer.header;
  bool same_shape = !strcmp(ours.call, theirs.call) && bytes == transfer.message.bytes;
  if (same_shape && ours.type == theirs.type && ours.op == theirs.op) return true;
  std::string message = std::string(ours.call) + " of " + std::to_string(transfer.message.bytes) +
                        " bytes met " + theirs.call + " of " + std::to_string(bytes) + " on rank " +
                        std::to_string(transfer.message.peer);
  if (same_shape) message += ours.type == theirs.type ? ", with another reduce op" : ", with another dtype";
  fault(message);
  return false;
}

// The sends come first, so that a peer gets this rank's header even if this rank then finds a mismatch.
static std::vector<Channel> channels_for(Communicator& comm, const Signature& signature,
                                         const Messages& sends, const Messages& receives) {
  std::vector<Channel> channels;
  for (int peer = 0; peer < comm.size; ++peer) channels.push_back({comm.ring(comm.rank, peer), true, {}});
  for (int peer = 0; peer < comm.size; ++peer) channels.push_back({comm.ring(peer, comm.rank), false, {}});
  for (const Message& each : sends) channels[each.peer].transfers.push_back({each, {signature, each.bytes}});
  for (const Message& each : receives) channels[comm.size + each.peer].transfers.push_back({each, {}});
  return channels;
}

void exchange(Communicator& comm, const Signature& signature, const Messages& sends,
              const Messages& receives) {
  std::vector<Channel> channels = channels_for(comm, signature, sends, receives);
  size_t left = sends.size() + receives.size();
  while (left && !comm.aborted) {
    bool moved = false;
    for (Channel& channel : channels) {
      while (!channel.transfers.empty() && advance(channel)) {
        moved = true;
        const Transfer& transfer = channel.transfers.front();
        if (transfer.has_header() && !agrees(signature, transfer)) return;
        if (!transfer.done()) continue;
        channel.transfers.pop_front();
        --left;
      }
    }
    if (!moved) usleep(200);
  }
}

}  // namespace sim::nccl
