// Stream capture, and CUDA's rules for it. Every function here needs `mutex` to be held.
//
// A call that breaks a rule returns CUDA's error for it, and invalidates the capture. From then on the
// capture's streams refuse all work, until the capture is ended.
#pragma once
#include <map>
#include <set>
#include <thread>

#include "device/graph.h"

namespace sim {

using Frontier = std::set<size_t>;  // the nodes that whatever comes next depends on

struct Capture {
  struct Member {
    size_t lane;
    Frontier frontier;
  };
  unsigned long long id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  Stream* origin = nullptr;
  std::map<Stream*, Member> members;
  std::shared_ptr<Graph> graph;  // null once the capture has ended
  bool invalidated = false;
};

// What an event holds after it was recorded on a capturing stream.
struct CapturedMark {
  std::shared_ptr<Capture> capture;
  Frontier frontier;
};

inline thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

// This one may be read without `mutex`.
inline std::atomic<bool> any_capture = false;

// The caller of `begin_capture` keeps `stream.capture->graph`, which `end_capture` lets go of.
cudaError_t begin_capture(Stream& stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(Stream& stream);

// These two take a stream that is capturing.
cudaError_t capture_node(Stream& stream, const char* what, std::vector<Region> regions, Issue issue);
cudaError_t capture_mark(Stream& stream, std::unique_ptr<CapturedMark>& mark);

// Any stream may wait on a captured mark, and joins the capture by doing so.
cudaError_t wait(Stream& stream, const CapturedMark& mark);

// Invalidates the capture because of `cause`, and returns `error`.
cudaError_t invalidate(Capture& capture, cudaError_t error, const std::string& cause);

// Each check returns the error that `call` must fail with, if any. A broken device fails them all.
// A potentially unsafe call is one that the modes of the thread and of the captures may forbid.
cudaError_t check_unsafe_call(const char* call);
// No mode lets the host wait on or query a capturing stream, its device or a captured event.
cudaError_t check_host_use(Stream& stream, const char* call);
cudaError_t check_host_use(const CapturedMark& mark, const char* call);
cudaError_t check_host_use_of_device(const char* call);

}  // namespace sim
