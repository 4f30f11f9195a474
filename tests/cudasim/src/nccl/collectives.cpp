// NCCL's collectives. Each is a job on its stream, or a node if that stream is capturing.
#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "device/capture.h"
#include "nccl/arithmetic.h"
#include "nccl/exchange.h"
#include "nccl/history.h"

namespace sim::nccl {

// One call, as its caller describes it.
struct Call {
  const char* name;
  Communicator* comm;
  cudaStream_t stream;
  size_t bytes;
  Type type;
  Op op = NO_OP;
};

// The sends and receives of one communicator between ncclGroupStart and ncclGroupEnd. They move together.
struct Batch {
  Call call;
  Messages sends, receives;
};

static thread_local int group_depth = 0;
static thread_local std::vector<Batch> batches;
static thread_local double multiplier = 1;  // torch makes a premultiplied sum just before it uses it

// DDP agrees on its buckets in int32, so that type moves even when kernels are skipped.
static bool moves_data(const Call& call) { return !skips_kernels() || call.type == INT32; }

static Signature signature_of(const Call& call) {
  Signature signature{{}, call.type, call.op};
  strncpy(signature.call, call.name, sizeof signature.call - 1);
  return signature;
}

static std::vector<Region> regions_of(const Messages& reads, const Messages& writes) {
  std::vector<Region> regions;
  for (const Message& message : reads) regions.push_back({message.data, message.bytes, false});
  for (const Message& message : writes) regions.push_back({message.data, message.bytes, true});
  return regions;
}

static void remember(const Call& call) {
  Lock lock(mutex);
  bool captured = any_capture && stream_of(call.stream).capture;
  history.add({call.name, call.bytes, call.type, call.op, call.comm->index, captured});
}

static void issue_call(const Call& call, Stream& stream, const std::vector<Region>& regions, const Job& job) {
  if (!moves_data(call)) return;
  if (call.comm->last_call) wait(stream, call.comm->last_call);
  tick(stream);
  for (const Region& region : regions) touch(stream, region, call.name);
  enqueue_blocking(stream, job);
  call.comm->last_call = record(stream);
}

static double bytes_for_peers(const Call& call, const Messages& messages) {
  double bytes = 0;
  for (const Message& message : messages) bytes += message.peer == call.comm->rank ? 0 : message.bytes;
  return bytes;
}

// As a ring would send it. An NVSwitch can sum, and can do no other op.
static timing::Traffic traffic_of(const Call& call, const Messages& reads, const Messages& writes) {
  std::string_view name = call.name;
  double ranks = call.comm->size;
  if (name == "AllReduce") return {2 * call.bytes * (ranks - 1) / ranks, 2, call.op == SUM};
  if (name == "Broadcast" || name == "Reduce") return {double(call.bytes)};
  return {std::max(bytes_for_peers(call, reads), bytes_for_peers(call, writes))};
}

// `make_job` is called only if the job may run, which keeps a skipped collective cheap.
template <class MakeJob>
static Result submit(const Call& call, const Messages& reads, const Messages& writes, MakeJob make_job) {
  if (sticky_error) return CUDA_ERROR;
  ++counters[COLLECTIVES];
  if (is_timed()) {
    Lock lock(mutex);
    timing::transfer(stream_of(call.stream).lane, call.comm->party, traffic_of(call, reads, writes));
  }
  if (!moves_data(call) && !any_capture) return SUCCESS;
  std::vector<Region> regions = regions_of(reads, writes);
  Job job = make_job();
  Lock lock(mutex);
  Stream& stream = stream_of(call.stream);
  if (stream.capture) {
    ++call.comm->captured_calls;
    std::shared_ptr<Communicator> held(call.comm, [](Communicator* comm) { --comm->captured_calls; });
    Issue issue = [call, regions, job, held](Lock&, Stream& lane) { issue_call(call, lane, regions, job); };
    return capture_node(stream, call.name, regions, issue) ? CUDA_ERROR : SUCCESS;
  }
  issue_call(call, stream, regions, job);
  return SUCCESS;
}

static Result submit_exchange(const Call& call, const Messages& sends, const Messages& receives) {
  return submit(call, sends, receives, [&] {
    return [=] { exchange(*call.comm, signature_of(call), sends, receives); };
  });
}

static Result move_data(const Call& call, const Messages& sends, const Messages& receives) {
  remember(call);
  return submit_exchange(call, sends, receives);
}

// Every rank that has an `out` gets a part of `count` values from each rank, and reduces them itself.
static Result reduce_data(const Call& call, const Messages& sends, void* out, size_t count) {
  if (!can_reduce(call.type)) return INVALID_ARGUMENT;
  remember(call);
  if (!count) return SUCCESS;
  Reduction how{call.type, call.op, multiplier};
  size_t bytes = out ? bytes_of(count, call.type) : 0;
  return submit(call, sends, {{call.comm->rank, out, bytes}}, [&] {
    return [=] {
      Communicator& comm = *call.comm;
      std::vector<char> parts(bytes * comm.size);
      exchange(comm, signature_of(call), sends, out ? part_for_each(comm, parts.data(), bytes) : Messages());
      if (out) reduce_parts(how, parts.data(), comm.size, count, out);
    };
  });
}

static Result end_batches() {
  Result result = SUCCESS;
  for (const Batch& batch : std::exchange(batches, {}))
    if (Result error = submit_exchange(batch.call, batch.sends, batch.receives)) result = error;
  return result;
}

// A batch may mix types, so its messages are compared by size alone.
static Result add_to_batch(const Call& call, Messages Batch::*direction, int peer, const void* data) {
  remember(call);
  auto batch = std::ranges::find(batches, call.comm, [](const Batch& each) { return each.call.comm; });
  if (batch == batches.end())
    batch = batches.insert(batch, Batch{{"SendRecv", call.comm, call.stream, 0, UINT8}, {}, {}});
  ((*batch).*direction).push_back({peer, data, call.bytes});
  return group_depth ? SUCCESS : end_batches();
}

extern "C" {

Result ncclAllReduce(const void* in, void* out, size_t count, Type type, Op op, Communicator* comm,
                     cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Call call{"AllReduce", comm, stream, bytes, type, op};
  return reduce_data(call, same_for_each(*comm, in, bytes), out, count);
}

Result ncclReduceScatter(const void* in, void* out, size_t count, Type type, Op op, Communicator* comm,
                         cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Call call{"ReduceScatter", comm, stream, bytes, type, op};
  return reduce_data(call, part_for_each(*comm, in, bytes), out, count);
}

Result ncclReduce(const void* in, void* out, size_t count, Type type, Op op, int root, Communicator* comm,
                  cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Call call{"Reduce", comm, stream, bytes, type, op};
  return reduce_data(call, {{root, in, bytes}}, comm->rank == root ? out : nullptr, count);
}

Result ncclAllGather(const void* in, void* out, size_t count, Type type, Communicator* comm,
                     cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Call call{"AllGather", comm, stream, bytes, type};
  return move_data(call, same_for_each(*comm, in, bytes), part_for_each(*comm, out, bytes));
}

Result ncclGather(const void* in, void* out, size_t count, Type type, int root, Communicator* comm,
                  cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Messages receives = comm->rank == root ? part_for_each(*comm, out, bytes) : Messages();
  return move_data({"Gather", comm, stream, bytes, type}, {{root, in, bytes}}, receives);
}

Result ncclAlltoAll(const void* in, void* out, size_t count, Type type, Communicator* comm,
                    cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Call call{"AlltoAll", comm, stream, bytes, type};
  return move_data(call, part_for_each(*comm, in, bytes), part_for_each(*comm, out, bytes));
}

Result ncclBroadcast(const void* in, void* out, size_t count, Type type, int root, Communicator* comm,
                     cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  Messages sends = comm->rank == root ? same_for_each(*comm, in, bytes) : Messages();
  return move_data({"Broadcast", comm, stream, bytes, type}, sends, {{root, out, bytes}});
}

Result ncclBcast(void* data, size_t count, Type type, int root, Communicator* comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

Result ncclSend(const void* in, size_t count, Type type, int peer, Communicator* comm, cudaStream_t stream) {
  return add_to_batch({"Send", comm, stream, bytes_of(count, type), type}, &Batch::sends, peer, in);
}

Result ncclRecv(void* out, size_t count, Type type, int peer, Communicator* comm, cudaStream_t stream) {
  return add_to_batch({"Recv", comm, stream, bytes_of(count, type), type}, &Batch::receives, peer, out);
}

Result ncclGroupStart() {
  ++group_depth;
  return SUCCESS;
}

Result ncclGroupEnd() {
  if (!group_depth) return INVALID_USAGE;
  return --group_depth ? SUCCESS : end_batches();
}

Result ncclRedOpCreatePreMulSum(Op* op, const void* scalar, Type type, int, Communicator*) {
  multiplier = read_scalar(scalar, type);
  *op = PREMULTIPLIED_SUM;
  return SUCCESS;
}

Result ncclRedOpDestroy(Op, Communicator*) { return SUCCESS; }

}  // extern "C"

}  // namespace sim::nccl
