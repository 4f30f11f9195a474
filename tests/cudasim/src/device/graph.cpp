#include "device/graph.h"

namespace sim {

static const Node* find_use_of_freed_memory(const Graph& graph) {
  for (const Node& node : graph.nodes)
    for (const Region& region : node.regions) {
      const char* start = static_cast<const char*>(region.start);
      if (owner_of(start) == PAGEABLE || owner_of(start + region.bytes - 1) == PAGEABLE) return &node;
    }
  return nullptr;
}

// A replay does not use the streams that were captured, and so is not ordered with their other work.
static std::vector<Stream*> streams_for(const Graph& graph, Stream& stream) {
  while (stream.branches.size() + 1 < graph.lanes) stream.branches.push_back(&new_stream(stream.device, 0));
  std::vector<Stream*> lanes{&stream};
  lanes.insert(lanes.end(), stream.branches.begin(), stream.branches.begin() + graph.lanes - 1);
  return lanes;
}

cudaError_t replay(Lock& lock, Graph& graph, Stream& stream) {
  if (const Node* node = find_use_of_freed_memory(graph)) {
    explain("a graph's " + node->what + " uses memory that was freed after the capture");
    return cudaErrorIllegalAddress;
  }
  if (graph.last_replay) wait(stream, graph.last_replay);
  std::vector<Stream*> lanes = streams_for(graph, stream);
  auto start = record(stream);
  for (Stream* lane : lanes) wait(*lane, start);
  std::vector<std::shared_ptr<Mark>> ends;
  for (const Node& node : graph.nodes) {
    Stream& lane = *lanes[node.lane];
    for (size_t earlier : node.after) wait(lane, ends[earlier]);
    node.issue(lock, lane);
    if (sticky_error) return sticky_error;
    ends.push_back(record(lane));
  }
  for (Stream* lane : lanes) wait(stream, record(*lane));
  graph.last_replay = record(stream);
  return cudaSuccess;
}

}  // namespace sim
