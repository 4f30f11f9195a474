// The runtime's calls that capture and launch graphs.
#include <utility>

#include "device/capture.h"

using namespace sim;

// Each handle points to one of these. A graph cannot be edited, so its executables share it.
struct CUgraph_st {
  std::shared_ptr<Graph> graph;
};
struct CUgraphExec_st {
  std::shared_ptr<Graph> graph;
};

// The caller's references are counted in `references`. A graph holds a copy of `object`.
struct CUuserObject_st {
  std::shared_ptr<void> object;
  unsigned references;
};

// The handle of the graph that each capture builds, by the capture's id.
static auto& graphs_in_capture = immortal<std::map<unsigned long long, std::unique_ptr<CUgraph_st>>>();

// A node's handle is its index, counted from 1. The array lasts until the thread asks again.
static const cudaGraphNode_t* handles_of(const Frontier& nodes) {
  static thread_local std::vector<cudaGraphNode_t> handles;
  handles.clear();
  for (size_t index : nodes) handles.push_back(reinterpret_cast<cudaGraphNode_t>(index + 1));
  return handles.data();
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  if (unsigned(*mode) > cudaStreamCaptureModeRelaxed) return cudaErrorInvalidValue;
  make_context();
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  if (sticky_error) return sticky_error;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (auto error = begin_capture(stream, mode)) return error;
  graphs_in_capture[stream.capture->id].reset(new CUgraph_st{stream.capture->graph});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* made) {
  std::unique_ptr<CUgraph_st> ended;  // it is declared before the lock, so it is destroyed after it
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  std::shared_ptr<Capture> capture = stream.capture;
  cudaError_t error = end_capture(stream);
  if (capture && !stream.capture) ended = std::move(graphs_in_capture.extract(capture->id).mapped());
  *made = error ? nullptr : ended.release();
  return error;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges,
                                     size_t* dependency_count) {
  *status = cudaStreamCaptureStatusNone;
  if (!any_capture) return cudaSuccess;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  const Capture* capture = stream.capture.get();
  if (!capture) return cudaSuccess;
  *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture->id;
  if (graph) *graph = graphs_in_capture.at(capture->id).get();
  const Frontier& frontier = capture->members.at(&stream).frontier;
  if (dependencies) *dependencies = handles_of(frontier);
  if (edges) *edges = nullptr;
  if (dependency_count) *dependency_count = frontier.size();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return any_capture ? cudaStreamGetCaptureInfo(handle, status) : cudaSuccess;
}

// The nodes can be counted, and not inspected.
cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return cudaErrorNotSupported;
  Lock lock(mutex);
  *count = handle->graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t, cudaGraphNode_t*, cudaGraphEdgeData*, size_t*) {
  return cudaErrorNotSupported;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t handle, unsigned long long) {
  *made = new CUgraphExec_st{handle->graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  if (sticky_error) return sticky_error;
  std::shared_ptr<Graph> graph = executable->graph;
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  if (stream.capture) return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, "a replay");
  ++counters[REPLAYS];
  return replay(lock, *graph, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
  delete handle;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// A user object is something that must live as long as a graph. The backend nccl2 keeps its work so.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* object, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  *made = new CUuserObject_st{{object, destroy}, references};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t handle, unsigned count) {
  handle->references -= count;
  if (!handle->references) delete handle;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle, unsigned count,
                                      unsigned flags) {
  Lock lock(mutex);
  graph->graph->user_objects.push_back(handle->object);
  return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(handle, count) : cudaSuccess;
}

}  // extern "C"
