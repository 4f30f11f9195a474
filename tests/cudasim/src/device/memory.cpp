#include "device/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

namespace sim {

struct Access {
  const char *start, *end;
  int stream;
  uint64_t tick;
  bool writes;
  std::string what;
};

struct Segment {
  size_t bytes;
  int owner;
  std::vector<Access> accesses;  // those that a later one could still race with
};

static auto& segments = immortal<std::map<const char*, Segment>>();

void* allocate(size_t bytes, int owner) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  if (!skips_kernels()) memset(start, 0xff, bytes);  // NaN, so that reading unwritten memory shows
  segments[static_cast<char*>(start)] = {bytes, owner, {}};
  return start;
}

void release(void* start) {
  if (auto found = segments.extract(static_cast<char*>(start))) munmap(start, found.mapped().bytes);
}

static Segment* segment_of(const void* address) {
  auto after = segments.upper_bound(static_cast<const char*>(address));
  if (after == segments.begin()) return nullptr;
  auto& [start, segment] = *--after;
  return address < start + segment.bytes ? &segment : nullptr;
}

int owner_of(const void* address) {
  Segment* segment = segment_of(address);
  return segment ? segment->owner : PAGEABLE;
}

static std::string describe(const Access& access) {
  return access.what + (access.writes ? " writes" : " reads") + " on stream " + std::to_string(access.stream);
}

// Two accesses race if they overlap, one writes, and no chain of waits puts the earlier before the later.
static bool races(const Access& old, const Access& next, const Clock& clock) {
  bool overlap = old.start < next.end && next.start < old.end;
  return overlap && (old.writes || next.writes) && clock.at(old.stream) < old.tick;
}

// Whatever would race with `old` from now on would also race with `next`.
static bool supersedes(const Access& next, const Access& old) {
  bool covers = next.start <= old.start && old.end <= next.end;
  return covers && (next.writes || (!old.writes && old.stream == next.stream));
}

void touch(Stream& stream, const Region& region, const char* what) {
  if (skips_kernels() || !region.bytes) return;
  Segment* segment = segment_of(region.start);
  if (!segment) return;
  stream.clock.merge(seen_by_host);  // the allocator may have queried events since the operation began
  const char* start = static_cast<const char*>(region.start);
  Access next{start, start + region.bytes, stream.id, stream.clock.at(stream.id), region.writes, what};
  for (const Access& old : segment->accesses)
    if (races(old, next, stream.clock))
      fault("race: " + describe(next) + " what " + describe(old) + ", with no wait between them");
  std::erase_if(segment->accesses, [&](const Access& old) {
    return supersedes(next, old) || seen_by_host.at(old.stream) >= old.tick;
  });
  segment->accesses.push_back(std::move(next));
}

}  // namespace sim
