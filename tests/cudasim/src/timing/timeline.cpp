#include "timing/timeline.h"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

namespace sim::timing {

constexpr size_t LAUNCH_QUEUE = 1024;  // the driver blocks the host when this many launches are pending

static auto& lanes = immortal<std::vector<Lane*>>();
static Lane* default_lane = nullptr;  // a timed process uses one device
static double link_free_at = 0;

static double stretched_ms(double us) {
  static double slowdown = setting("CUDASIM_SLOWDOWN", 1);
  return us * slowdown / 1000;
}

double memory_us(double bytes) {
  static double rate = setting("CUDASIM_MEMORY_GBS", 2700) * 1e3;
  return bytes / rate;
}

double arithmetic_us(double flops) {
  static double rate = setting("CUDASIM_TFLOPS", 600) * 1e6;
  return flops / rate;
}

// A collective starts when the last rank comes to it. Large ones share one link, whatever their communicator.
static bool place_collective(Lane& lane, const Item& item, double ready) {
  Party& party = *item.party;
  bool is_large = item.wire_ms > item.ms;
  size_t slot = party.finished % Arrivals::KEPT;
  if (Arrivals& mine = party.ranks[party.rank]; mine.count == party.finished) {
    mine.ms[slot] = is_large ? std::max(ready, link_free_at) : ready;
    ++mine.count;
  }
  for (int rank = 0; rank < party.size; ++rank) {
    if (party.ranks[rank].count <= party.finished) return false;
    ready = std::max(ready, party.ranks[rank].ms[slot]);
  }
  ++party.finished;
  lane.free_at = ready + item.ms + item.wire_ms;
  if (is_large) link_free_at = lane.free_at;
  return true;
}

// Gives the item its time, and says whether that can be known yet.
static bool place(Lane& lane, const Item& item) {
  double ready = std::max(lane.free_at, item.issued);
  if (item.kind == Item::COLLECTIVE) return place_collective(lane, item, ready);
  if (item.kind == Item::WAIT) {
    if (item.moment->known) lane.free_at = std::max(lane.free_at, item.moment->ms);
    return item.moment->known;
  }
  // There is one device, so a side stream's kernel takes its time from the default stream, if that is busy.
  if (default_lane && default_lane != &lane)
    default_lane->free_at += std::clamp(default_lane->free_at - ready, 0.0, item.ms);
  lane.free_at = ready + item.ms;
  if (item.moment) *item.moment = {true, lane.free_at};
  return true;
}

static void place_all() {
  for (bool moved = true; std::exchange(moved, false);)
    for (Lane* lane : lanes)
      for (; !lane->unplaced.empty() && place(*lane, lane->unplaced.front()); moved = true)
        lane->unplaced.pop_front();
}

// Peers wait to hear when this rank's streams arrive, even while its host makes no call.
static void keep_placing() {
  for (;; usleep(1000)) {
    Lock lock(mutex);
    place_all();
  }
}

static void issue(Lane& lane, Item item) {
  if (lane.is_default && item.kind == Item::KERNEL) default_lane = &lane;
  if (lane.unplaced.empty() && place(lane, item)) return;
  if (lanes.empty()) std::thread(keep_placing).detach();
  if (!std::exchange(lane.is_listed, true)) lanes.push_back(&lane);
  lane.unplaced.push_back(std::move(item));
}

void launch(Lock& lock, Lane& lane, double us) {
  if (lane.launches.size() >= LAUNCH_QUEUE) {
    auto oldest = lane.launches.front();
    lane.launches.pop_front();
    wait_on_host(lock, oldest);
  }
  auto end = lane.launches.emplace_back(std::make_shared<Moment>());
  issue(lane, {Item::KERNEL, now_ms(), stretched_ms(LAUNCH_US + us), 0, end});
}

void launch_kernel(Lock& lock, Lane& lane) {
  ++kernels_launched;
  last_lane = &lane;
  launch(lock, lane, 0);
}

void extend(Lane& lane, double us) { issue(lane, {Item::KERNEL, now_ms(), stretched_ms(us)}); }

void transfer(Lane& lane, Party& party, Traffic traffic) {
  static double latency_us = setting("CUDASIM_LATENCY_US", 30), link_gbs = setting("CUDASIM_LINK_GBS", 370);
  static double switch_gbs = setting("CUDASIM_SWITCH_GBS", link_gbs);
  if (party.size == 1) return;
  counters[BYTES_SENT] += traffic.bytes;
  double wire_us = traffic.bytes / (traffic.in_switch ? switch_gbs : link_gbs) / 1e3;
  if (party.last) wait(lane, party.last);
  double start_ms = stretched_ms(latency_us * traffic.phases / 2);
  issue(lane, {Item::COLLECTIVE, now_ms(), start_ms, stretched_ms(wire_us), nullptr, &party});
  party.last = record(lane);
}

std::shared_ptr<Moment> record(Lane& lane) {
  auto moment = std::make_shared<Moment>();
  issue(lane, {Item::RECORD, now_ms(), 0, 0, moment});
  return moment;
}

void wait(Lane& lane, std::shared_ptr<Moment> moment) { issue(lane, {Item::WAIT, 0, 0, 0, moment}); }

bool has_passed(const Moment& moment) { return moment.known && moment.ms <= now_ms(); }

void wait_on_host(Lock& lock, std::shared_ptr<Moment> moment) {
  while (!has_passed(*moment)) {
    double ms = moment->known ? moment->ms - now_ms() : 0.5;
    lock.unlock();
    usleep(std::max(0.0, ms * 1000) + 1);
    lock.lock();
    place_all();
  }
}

}  // namespace sim::timing

// For ops/roofline.cpp.
extern "C" {

uint64_t simKernelsLaunched() { return sim::timing::kernels_launched; }

// The op that launched this thread's last kernel takes as long as its arithmetic or its memory traffic.
void simCharge(double flops, double bytes) {
  using namespace sim::timing;
  sim::Lock lock(sim::mutex);
  extend(*last_lane, std::max(arithmetic_us(flops), memory_us(bytes)));
}

}  // extern "C"
