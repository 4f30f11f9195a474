// The arithmetic of a reduction.
#pragma once
#include "nccl/types.h"

namespace sim::nccl {

struct Reduction {
  Type type;
  Op op;
  double multiplier;  // for PREMULTIPLIED_SUM
};

inline bool can_reduce(Type type) { return type <= BFLOAT16; }

// `parts` holds `count` values from each rank in turn.
void reduce_parts(const Reduction& how, const void* parts, int ranks, size_t count, void* out);

double read_scalar(const void* scalar, Type type);

}  // namespace sim::nccl
