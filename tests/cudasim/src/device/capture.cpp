#include "device/capture.h"

namespace sim {

static auto& captures = immortal<std::vector<Capture*>>();  // those that have begun and not ended

cudaError_t invalidate(Capture& capture, cudaError_t error, const std::string& cause) {
  if (!capture.invalidated) explain("capture invalidated by " + cause);
  capture.invalidated = true;
  return error;
}

cudaError_t begin_capture(Stream& stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  if (stream.is_default) return cudaErrorStreamCaptureUnsupported;
  if (stream.capture) return cudaErrorIllegalState;
  stream.capture = std::make_shared<Capture>();
  Capture& capture = *stream.capture;
  capture.id = ++last_id;
  capture.mode = mode;
  capture.thread = std::this_thread::get_id();
  capture.origin = &stream;
  capture.members[&stream] = {0, {}};
  capture.graph = std::make_shared<Graph>();
  captures.push_back(&capture);
  any_capture = true;
  return cudaSuccess;
}

// The last node that the origin stream has not waited for, directly or through other nodes.
static const Node* find_unjoined(const Capture& capture) {
  const std::vector<Node>& nodes = capture.graph->nodes;
  Frontier joined = capture.members.at(capture.origin).frontier;
  for (size_t index = nodes.size(); index-- > 0;) {
    if (!joined.contains(index)) return &nodes[index];
    joined.insert(nodes[index].after.begin(), nodes[index].after.end());
  }
  return nullptr;
}

cudaError_t end_capture(Stream& stream) {
  std::shared_ptr<Capture> capture = stream.capture;
  if (!capture) return cudaErrorIllegalState;
  if (&stream != capture->origin)
    return invalidate(*capture, cudaErrorStreamCaptureUnmatched, "an end on another stream");
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id())
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread, "an end on another thread");
  cudaError_t error = cudaSuccess;
  if (capture->invalidated) {
    error = cudaErrorStreamCaptureInvalidated;
  } else if (const Node* node = find_unjoined(*capture)) {
    error = invalidate(*capture, cudaErrorStreamCaptureUnjoined, "an unjoined " + node->what);
  }
  for (auto& member : capture->members) member.first->capture = nullptr;
  std::erase(captures, capture.get());
  any_capture = !captures.empty();
  capture->graph = nullptr;
  return error;
}

cudaError_t capture_node(Stream& stream, const char* what, std::vector<Region> regions, Issue issue) {
  Capture& capture = *stream.capture;
  if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
  std::erase_if(regions, [](const Region& each) { return !each.bytes || owner_of(each.start) == PAGEABLE; });
  auto& [lane, frontier] = capture.members.at(&stream);
  std::vector<Node>& nodes = capture.graph->nodes;
  nodes.push_back({what, std::move(regions), std::move(issue), lane, {frontier.begin(), frontier.end()}});
  frontier = {nodes.size() - 1};
  return cudaSuccess;
}

cudaError_t capture_mark(Stream& stream, std::unique_ptr<CapturedMark>& mark) {
  if (stream.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  const Frontier& frontier = stream.capture->members.at(&stream).frontier;
  mark = std::make_unique<CapturedMark>(CapturedMark{stream.capture, frontier});
  return cudaSuccess;
}

static cudaError_t refuse_ended(const char* call) {
  explain(std::string(call) + " got an event that was last recorded in a capture that has ended");
  return cudaErrorInvalidValue;
}

cudaError_t wait(Stream& stream, const CapturedMark& mark) {
  Capture& capture = *mark.capture;
  if (!capture.graph) {
    if (!stream.capture) return refuse_ended("cudaStreamWaitEvent");
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "a wait on an earlier capture");
  }
  if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
  if (stream.is_default)
    return invalidate(capture, cudaErrorStreamCaptureImplicit, "the default stream waiting on it");
  if (stream.capture && stream.capture != mark.capture) {
    invalidate(*stream.capture, cudaErrorStreamCaptureMerge, "a wait on another capture");
    return invalidate(capture, cudaErrorStreamCaptureMerge, "another capture waiting on it");
  }
  if (!stream.capture) {
    stream.capture = mark.capture;
    capture.members[&stream] = {capture.graph->lanes++, {}};
  }
  capture.members.at(&stream).frontier.insert(mark.frontier.begin(), mark.frontier.end());
  return cudaSuccess;
}

// These are the rules that CUDA documents under cudaThreadExchangeStreamCaptureMode.
static bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
  return thread_capture_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

static cudaError_t refuse_call(Capture& capture, const char* call) {
  bool own = capture.thread == std::this_thread::get_id();
  std::string cause = std::string(call) + (own ? " on its own thread" : " on another thread");
  return invalidate(capture, cudaErrorStreamCaptureUnsupported, cause);
}

cudaError_t check_unsafe_call(const char* call) {
  cudaError_t error = sticky_error;
  if (error) return error;
  for (Capture* capture : captures)
    if (forbids_unsafe_calls(*capture)) error = refuse_call(*capture, call);
  return error;
}

cudaError_t check_host_use(Stream& stream, const char* call) {
  if (stream.capture && !sticky_error) return refuse_call(*stream.capture, call);
  return check_unsafe_call(call);
}

cudaError_t check_host_use(const CapturedMark& mark, const char* call) {
  if (sticky_error) return sticky_error;
  if (!mark.capture->graph) return refuse_ended(call);
  return invalidate(*mark.capture, cudaErrorCapturedEvent, std::string(call) + " of a captured event");
}

cudaError_t check_host_use_of_device(const char* call) {
  cudaError_t error = check_unsafe_call(call);
  if (error) return error;
  for (Capture* capture : captures)
    if (capture->origin->device == current_device) error = refuse_call(*capture, call);
  return error;
}

}  // namespace sim
