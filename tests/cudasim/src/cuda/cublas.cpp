// cuBLAS, which is reached only when kernels are skipped. Each product counts as one kernel.
// The calls declare only the arguments that they read, and 0 is cuBLAS's code for success.
#include "device/streams.h"

static thread_local cudaStream_t cublas_stream = nullptr;

static int make_handle(void** handle) {
  static char anything;
  *handle = &anything;
  return 0;
}

static int launch_product(cudaStream_t stream = cublas_stream) {
  constexpr int EXECUTION_FAILED = 13;
  if (sim::sticky_error) return EXECUTION_FAILED;
  ++sim::counters[sim::KERNELS];
  if (!sim::skips_kernels()) sim::fault("there is no stand-in for the op that called cuBLAS");
  if (sim::is_timed()) {
    sim::Lock lock(sim::mutex);
    sim::timing::launch_kernel(lock, sim::stream_of(stream).lane);
  }
  return 0;
}

extern "C" {

int cublasCreate_v2(void** handle) { return make_handle(handle); }
int cublasLtMatmulDescCreate(void** handle) { return make_handle(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return make_handle(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return make_handle(handle); }

int cublasDestroy_v2() { return 0; }
int cublasGetPointerMode_v2() { return 0; }
int cublasSetMathMode() { return 0; }
int cublasSetPointerMode_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasLtMatmulDescDestroy() { return 0; }
int cublasLtMatmulDescSetAttribute() { return 0; }
int cublasLtMatmulPreferenceDestroy() { return 0; }
int cublasLtMatmulPreferenceSetAttribute() { return 0; }
int cublasLtMatrixLayoutDestroy() { return 0; }
int cublasLtMatrixLayoutSetAttribute() { return 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasGetMathMode(void*, int* mode) {
  *mode = 0;
  return 0;
}

int cublasSetStream_v2(void*, cudaStream_t stream) {
  cublas_stream = stream;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, size_t, cudaStream_t stream) {
  return launch_product(stream);
}

int cublasGemmEx() { return launch_product(); }
int cublasGemmStridedBatchedEx() { return launch_product(); }
int cublasSdot_v2() { return launch_product(); }
int cublasSgemm_v2() { return launch_product(); }
int cublasSgemmStridedBatched() { return launch_product(); }
int cublasSgemv_v2() { return launch_product(); }

}  // extern "C"
