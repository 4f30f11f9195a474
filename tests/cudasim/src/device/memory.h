// Device memory, which is host memory, and the race check over it. All of it needs `mutex` to be held.
#pragma once
#include "device/streams.h"

namespace sim {

// Memory is owned by a device, which has an index from 0, or by one of these.
constexpr int PINNED = -1, PAGEABLE = -2;

struct Region {
  const void* start;
  size_t bytes;
  bool writes;
};

void* allocate(size_t bytes, int owner);
void release(void* start);
int owner_of(const void* address);

// Notes that the stream's current operation, named `what`, uses the region. A race is a fault.
void touch(Stream& stream, const Region& region, const char* what);

}  // namespace sim
