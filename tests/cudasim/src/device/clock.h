// A vector clock: for each stream, the last of its operations that is known to come earlier.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

namespace sim {

class Clock {
 public:
  uint64_t at(size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }

  void advance(size_t stream) {
    if (ticks.size() <= stream) ticks.resize(stream + 1);
    ++ticks[stream];
  }

  void merge(const Clock& other) {
    size_t size = other.ticks.size();
    if (ticks.size() < size) ticks.resize(size);
#pragma GCC unroll 4  // most of the cost of an event is in this loop
    for (size_t stream = 0; stream < size; ++stream)
      if (ticks[stream] < other.ticks[stream]) ticks[stream] = other.ticks[stream];
  }

 private:
  std::vector<uint64_t> ticks;
};

}  // namespace sim
