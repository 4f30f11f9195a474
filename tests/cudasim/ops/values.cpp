// Stands in for values, so that a check on the device gets the answer that a real run would give it.
//
// Each tensor is taken to hold one typical value, which is remembered and not written. Arithmetic gives a third,
// rounded to the result's dtype, and a copy keeps what it can. So a float32 gradient is a 16-bit value exactly
// when it was computed in 16 bits. Small results of checks are really written, and other small results are zeros.
#include <cstring>
#include <map>
#include <mutex>

#include "observer.h"

namespace ops {

constexpr float TYPICAL = 1.0f / 3;
constexpr size_t SMALL_BYTES = 64 << 10;

struct Range {
  const char* end;
  float value;
};

// They are never destroyed, since torch's threads outlive static destructors.
static auto& ranges = *new std::map<const char*, Range>;
static auto& ranges_mutex = *new std::mutex;

static float value_of(const Memory& memory) {
  auto after = ranges.upper_bound(memory.start);
  return after != ranges.begin() && memory.start < (--after)->second.end ? after->second.value : TYPICAL;
}

static void assign(const Memory& memory, float value) {
  if (!memory.span) return;
  if (memory.type == at::kBFloat16) value = at::BFloat16(value);
  if (memory.type == at::kHalf) value = at::Half(value);
  ranges.erase(ranges.lower_bound(memory.start), ranges.lower_bound(memory.start + memory.span));
  ranges[memory.start] = {memory.start + memory.span, value};
}

// For the one-element result of a reduction that picks one of its input's values.
static void write(const Memory& result, float value) {
  assign(result, value);
  std::memset(result.start, 0, result.span);
  if (result.type == at::kFloat) std::memcpy(result.start, &value, sizeof value);
  if (result.type == at::kByte || result.type == at::kBool) *result.start = value != 0;
}

static bool is_small(const Memory& memory) { return memory.span <= SMALL_BYTES && memory.span == memory.bytes; }

static void concatenate(const Operand& parts, const Memory& result) {
  char* next = result.start;
  for (const Memory& part : parts) {
    if (part.type != result.type || next + part.span > result.start + result.span) return;
    std::memcpy(next, part.start, part.span);
    next += part.span;
  }
}

void make_up_values(const Op& op) {
  std::lock_guard lock(ranges_mutex);
  std::string_view name = op.name;
  const Operand& written = op.outputs.empty() && name.ends_with('_') ? op.inputs[0] : op.outputs;
  if (name == "clamp_") return;  // a typical value is within any limits
  for (size_t index = 0; index < written.size(); ++index) {
    const Memory& result = written[index];
    if (name == "copy_" || name == "_foreach_copy_") {
      assign(result, index < op.inputs[1].size() ? value_of(op.inputs[1][index]) : TYPICAL);
    } else if (op.picks_a_value) {
      write(result, value_of(op.inputs[0][index]));
    } else if (name == "ne" && !op.inputs[1].empty()) {
      assign(result, value_of(op.inputs[0][0]) != value_of(op.inputs[1][0]));
    } else {
      assign(result, name == "zero_" || name == "fill_" || name == "_foreach_zero_" ? 0 : TYPICAL);
      if (is_small(result) && !name.ends_with('_')) std::memset(result.start, 0, result.span);
      if (is_small(result) && name == "cat") concatenate(op.inputs[0], result);
    }
  }
}

}  // namespace ops
