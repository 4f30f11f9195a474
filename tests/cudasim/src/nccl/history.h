// The collectives that this process called last, for tests to read. It needs `mutex` to be held.
#pragma once
#include <cstdint>

#include "nccl/types.h"

namespace sim::nccl {

// Python declares the same fields.
struct Called {
  const char* call;
  size_t bytes;
  Type type;
  Op op;
  int communicator;
  bool captured;
};

// It has a fixed size, so that keeping it costs a benchmark no allocation.
class History {
 public:
  static constexpr size_t CAPACITY = 4096;

  void add(const Called& called) { entries[added++ % CAPACITY] = called; }
  void clear() { added = 0; }

  // Copies the entries out, oldest first, and returns how many there are.
  size_t read(Called* out) const {
    size_t first = added > CAPACITY ? added - CAPACITY : 0;
    for (size_t index = first; index < added; ++index) *out++ = entries[index % CAPACITY];
    return added - first;
  }

 private:
  Called entries[CAPACITY];
  size_t added = 0;
};

inline History history;

}  // namespace sim::nccl
