#include "observer.h"

#include <ATen/record_function.h>

#include <cmath>

extern "C" uint64_t simKernelsLaunched();
extern "C" void simCharge(double flops, double bytes);

namespace ops {

struct Frame : at::ObserverContext {
  Op op;
  uint64_t launched, charged;
};

static thread_local uint64_t charged = 0;  // the launches that an inner op has paid for

static void collect(const c10::IValue& value, Operand& found) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) collect(item, found);
    return;
  }
  if (!value.isTensor()) return;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.is_cuda() || !tensor.has_storage()) return;
  if (tensor.key_set().has(c10::DispatchKey::Python)) return;  // a subclass, whose own operators are seen instead
  int64_t distinct = 1, last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    distinct *= tensor.stride(axis) ? tensor.size(axis) : 1;
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  char* base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  size_t width = tensor.element_size(), span = base && tensor.numel() ? (last + 1) * width : 0;
  found.push_back({base + tensor.storage_offset() * width, span, double(distinct * width), tensor.scalar_type()});
}

static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
  std::string_view name = call.name();
  if (!name.starts_with("aten::")) return nullptr;
  name.remove_prefix(6);
  auto frame = std::make_unique<Frame>();
  frame->launched = simKernelsLaunched();
  frame->charged = charged;
  frame->op = {name, call.overload_name() == std::string_view("out"), flops_of(name, call.inputs()), {}, {}};
  frame->op.picks_a_value =
      name == "_foreach_max" || (name == "_foreach_norm" && std::isinf(call.inputs()[1].toScalar().toDouble()));
  for (const c10::IValue& value : call.inputs()) collect(value, frame->op.inputs.emplace_back());
  return frame;
}

static void end(const at::RecordFunction& call, at::ObserverContext* context) {
  auto* frame = static_cast<Frame*>(context);
  if (!frame) return;
  Op& op = frame->op;
  uint64_t own = simKernelsLaunched() - frame->launched - (charged - frame->charged);
  // A copy may be a memcpy, which charges for itself, and new memory has values too.
  if (!own && op.name != "copy_" && op.name != "zero_" && op.name != "empty") return;
  for (const c10::IValue& result : call.outputs()) collect(result, op.outputs);
  make_up_values(op);
  charged += own;
  if (own) simCharge(op.flops, traffic_of(op));
}

static const auto registered = at::addGlobalCallback(
    at::RecordFunctionCallback(begin, end).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));

}  // namespace ops
