// In the timed mode, this library watches each op that torch dispatches. No kernel runs, so it charges the op's
// time, and makes up the few values that a program takes decisions on.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string_view>
#include <vector>

namespace ops {

using Arguments = c10::ArrayRef<const c10::IValue>;

// The memory of one dense CUDA tensor. It holds no reference, which could change what autograd does.
struct Memory {
  char* start;
  size_t span;    // in bytes, with any gaps
  double bytes;   // that a kernel reads or writes
  at::ScalarType type;
};
using Operand = std::vector<Memory>;  // a list of tensors has several, and any other value has none

// One call. Its name has no namespace, and no overload.
struct Op {
  std::string_view name;
  bool has_out = false;  // its last argument is where the result goes
  double flops = 0;
  std::vector<Operand> inputs;
  Operand outputs;
  bool picks_a_value = false;  // each result is one of its input's values, as a maximum is
};

// roofline.cpp
double flops_of(std::string_view name, Arguments arguments);
double traffic_of(const Op& op);

// values.cpp
void make_up_values(const Op& op);

}  // namespace ops
