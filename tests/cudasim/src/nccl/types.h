// The types of nccl.h that the simulator reads. That header itself needs files that only nvcc brings.
#pragma once
#include <climits>
#include <cstddef>

namespace sim::nccl {

enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR };

// Python names the values of these two in the same order.
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, E4M3, E5M2 };
enum Op { NO_OP = -1, SUM, PRODUCT, MAX, MIN, AVERAGE, PREMULTIPLIED_SUM };

inline size_t bytes_of(size_t count, Type type) {
  constexpr size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * WIDTHS[type];
}

struct UniqueId {
  char name[128];
};

// The first fields of ncclConfig_t. Later versions of NCCL only add fields after these.
struct Config {
  static constexpr int UNSET = INT_MIN;
  size_t size = 0;
  unsigned magic = 0, version = 0;
  int blocking = UNSET, cga_cluster_size = UNSET, min_ctas = UNSET, max_ctas = UNSET;
  const char* net_name = nullptr;
  int split_share = UNSET;
};

}  // namespace sim::nccl
