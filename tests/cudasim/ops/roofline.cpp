// An op's arithmetic and its memory traffic. It takes as long as the slower of the two.
#include "observer.h"

namespace ops {

double flops_of(std::string_view name, Arguments arguments) {
  bool adds = name == "addmm" || name == "addmm_" || name == "baddbmm";
  if (adds || name == "mm" || name == "bmm") {
    const at::Tensor &left = arguments[adds].toTensor(), &right = arguments[adds + 1].toTensor();
    return 2.0 * left.numel() * right.size(-1) * (left.element_size() / 2);  // float32 is taken to run as TF32
  }
  bool backward = name == "_flash_attention_backward";
  if (!backward && name != "_flash_attention_forward") return 0;
  const at::Tensor &query = arguments[backward].toTensor(), &key = arguments[backward + 1].toTensor();
  bool causal = arguments[backward ? 11 : 8].toBool();
  double flops = 4.0 * query.numel() * key.size(1) * (causal ? 0.5 : 1) * (backward ? 2.5 : 1);
  return 2 * flops;  // attention reaches half of a product's rate
}

static double bytes_of(const Operand& operand) {
  double bytes = 0;
  for (const Memory& memory : operand) bytes += memory.bytes;
  return bytes;
}

// An op reads its inputs and writes its results, of which an in-place op's first argument is one.
double traffic_of(const Op& op) {
  std::string_view name = op.name;
  auto input = [&](size_t index) { return bytes_of(op.inputs[index]); };
  if (name.starts_with("index_add") || name.starts_with("_index_put")) return 0;  // a few rows of a table
  double bytes = bytes_of(op.outputs);
  for (size_t index = 0; index + op.has_out < op.inputs.size(); ++index) bytes += input(index);
  // These do not read all of one input.
  if (name == "copy_" || name == "fill_" || name == "zero_") return bytes - input(0);
  if (name == "index_select" || name == "gather" || name.starts_with("nll_loss"))
    return bytes - input(name == "nll_loss_backward");
  // These write in place, and give no result.
  if (name == "_foreach_copy_" || name == "_foreach_zero_") return bytes;
  if (name.starts_with("_foreach") && name.ends_with('_')) return bytes + input(0);
  if (name.starts_with("_fused_adam")) return bytes + input(0) + input(2) + input(3);
  return bytes;
}

}  // namespace ops
