// NCCL's calls that make, describe and end communicators.
#include "nccl/communicator.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <random>
#include <utility>

#include "nccl/exchange.h"

namespace sim::nccl {

static timing::Arrivals* arrivals_behind(Ring* rings, int size) {
  return reinterpret_cast<timing::Arrivals*>(rings + size * size);
}

// Maps the rings, and waits for every rank to do so. Behind them lie each rank's arrivals for the timed mode,
// and a count of the ranks that have come.
static Ring* connect(const UniqueId& id, int size, int rank) {
  size_t bytes = size * size * sizeof(Ring) + size * sizeof(timing::Arrivals) + sizeof(std::atomic<int>);
  int file = shm_open(id.name, O_CREAT | O_RDWR, 0600);
  if (file < 0) return nullptr;
  void* memory = MAP_FAILED;
  if (!ftruncate(file, bytes)) memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (memory == MAP_FAILED) return nullptr;
  Ring* rings = static_cast<Ring*>(memory);
  auto& arrived = *reinterpret_cast<std::atomic<int>*>(arrivals_behind(rings, size) + size);
  rings[rank * size + rank].writer = getpid();
  if (++arrived == size) shm_unlink(id.name);
  while (arrived < size) usleep(1000);
  return rings;
}

// NCCL cannot end a communicator while a graph that captured one of its calls exists.
static void await_graphs(Communicator& comm) {
  while (comm.captured_calls) usleep(1000);
}

static bool is_gone(pid_t process) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line);
  return line.empty() || line[line.rfind(')') + 2] == 'Z';
}

// The rings stay mapped for any job that is under way, but no longer count as this process's memory.
static Result release(Communicator& comm) {
  await_graphs(comm);
  madvise(comm.rings, comm.size * comm.size * sizeof(Ring), MADV_DONTNEED);
  return SUCCESS;
}

static Result refuse(const char* call) {
  explain(std::string(call) + " is not simulated");
  return INVALID_USAGE;
}

extern "C" {

Result ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->name, sizeof id->name, "/cudasim-%08x%08x", random(), random());
  return SUCCESS;
}

Result ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, const Config* config) {
  Ring* rings = connect(id, size, rank);
  if (!rings) return SYSTEM_ERROR;
  auto* comm = new Communicator;
  comm->id = id;
  comm->rank = rank;
  comm->size = size;
  comm->device = current_device;
  comm->rings = rings;
  comm->party = {rank, size, arrivals_behind(rings, size), 0, nullptr};
  if (config) comm->config = *config;
  Lock lock(mutex);
  comm->index = counters[COMMUNICATORS]++;
  communicators.push_back(comm);
  *made = comm;
  return SUCCESS;
}

Result ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

Result ncclCommInitRankScalable(Communicator** made, int size, int rank, int, const UniqueId* ids,
                                const Config* config) {
  return ncclCommInitRankConfig(made, size, ids[0], rank, config);
}

// With no config of its own, the child takes its parent's.
Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** made, const Config* config) {
  struct Choice {
    int color, key, rank;
  };
  Choice mine{color, key, parent->rank};
  std::vector<Choice> all(parent->size);
  auto sends = same_for_each(*parent, &mine, sizeof mine);
  exchange(*parent, {"Split", UINT8}, sends, part_for_each(*parent, all.data(), sizeof mine));
  UniqueId id{};
  snprintf(id.name, sizeof id.name, "%.100s-%d-%d", parent->id.name, parent->splits++, color);
  *made = nullptr;
  if (color < 0) return SUCCESS;
  int size = 0, rank = 0;
  for (const Choice& other : all) {
    if (other.color != color) continue;
    ++size;
    if (std::pair(other.key, other.rank) < std::pair(key, mine.rank)) ++rank;
  }
  return ncclCommInitRankConfig(made, size, id, rank, config ? config : &parent->config);
}

// This ends only the communicator's own calls. Freeing its memory then waits for all work on the device.
Result ncclCommAbort(Communicator* comm) {
  if (!comm) return SUCCESS;
  comm->aborted = true;
  Lock lock(mutex);
  drain_device(lock, comm->device);
  lock.unlock();
  return release(*comm);
}

Result ncclCommRevoke(Communicator* comm, int) {
  comm->aborted = true;
  return SUCCESS;
}

Result ncclCommFinalize(Communicator* comm) {
  await_graphs(*comm);
  Lock lock(mutex);
  if (std::shared_ptr<Mark> last = comm->last_call) synchronize(lock, *last);
  return SUCCESS;
}

Result ncclCommDestroy(Communicator* comm) { return comm ? release(*comm) : SUCCESS; }

// A network tells NCCL that a peer has died, once a call waits for that peer. NVLink does not.
Result ncclCommGetAsyncError(Communicator* comm, Result* error) {
  *error = SUCCESS;
  if (!has_network() || comm->aborted) return SUCCESS;
  Lock lock(mutex);
  for (int peer = 0; comm->last_call && !comm->last_call->done && peer < comm->size; ++peer)
    if (is_gone(comm->ring(peer, peer).writer)) *error = REMOTE_ERROR;
  return SUCCESS;
}

Result ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

Result ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

Result ncclCommRegister(Communicator*, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return SUCCESS;
}

Result ncclCommDeregister(Communicator*, void*) { return SUCCESS; }

Result ncclMemAlloc(void** start, size_t bytes) { return cudaMalloc(start, bytes) ? CUDA_ERROR : SUCCESS; }
Result ncclMemFree(void* start) { return cudaFree(start) ? CUDA_ERROR : SUCCESS; }

// Without these, the real NCCL would be handed a simulated communicator, and crash.
Result ncclCommGetUniqueId() { return refuse(__func__); }
Result ncclCommGrow() { return refuse(__func__); }
Result ncclCommMemStats() { return refuse(__func__); }
Result ncclCommResume() { return refuse(__func__); }
Result ncclCommShrink() { return refuse(__func__); }
Result ncclCommSuspend() { return refuse(__func__); }
Result ncclCommWindowRegister() { return refuse(__func__); }

}  // extern "C"

}  // namespace sim::nccl
