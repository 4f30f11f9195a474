#include "nccl/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace sim::nccl {

struct Bfloat16 {
  uint16_t bits;

  // Rounds to the nearest value, and ties to the even one.
  Bfloat16(double value) {
    auto wide = std::bit_cast<uint32_t>(float(value));
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator double() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Calls `use` with a null pointer to the C++ type that stands for `type`.
template <class Use>
static auto with_type(Type type, Use use) {
  switch (type) {
    case INT8: return use(static_cast<int8_t*>(nullptr));
    case UINT8: return use(static_cast<uint8_t*>(nullptr));
    case INT32: return use(static_cast<int32_t*>(nullptr));
    case UINT32: return use(static_cast<uint32_t*>(nullptr));
    case INT64: return use(static_cast<int64_t*>(nullptr));
    case UINT64: return use(static_cast<uint64_t*>(nullptr));
    case FLOAT16: return use(static_cast<_Float16*>(nullptr));
    case FLOAT32: return use(static_cast<float*>(nullptr));
    case BFLOAT16: return use(static_cast<Bfloat16*>(nullptr));
    default: return use(static_cast<double*>(nullptr));
  }
}

// Each step is rounded to T, so that a 16-bit sum overflows where NCCL's would.
template <class T>
static T combine(Op op, T left, T right) {
  using Wide = std::conditional_t<sizeof(T) == 2, double, T>;
  Wide a = left, b = right;
  switch (op) {
    case PRODUCT: return T(a * b);
    case MAX: return T(std::max(a, b));
    case MIN: return T(std::min(a, b));
    default: return T(a + b);
  }
}

// For an average, NCCL scales floating-point values before the sum, and divides integers after it.
template <class T>
static void reduce_values(const Reduction& how, const T* parts, int ranks, size_t count, T* out) {
  bool divides = how.op == AVERAGE && std::is_integral_v<T>;
  double scale = how.op == PREMULTIPLIED_SUM ? how.multiplier : 1;
  if (how.op == AVERAGE && !divides) scale = 1.0 / ranks;
  auto scaled = [&](T value) { return scale == 1 ? value : T(double(value) * scale); };
  for (size_t index = 0; index < count; ++index) {
    T total = scaled(parts[index]);
    for (int rank = 1; rank < ranks; ++rank)
      total = combine(how.op, total, scaled(parts[rank * count + index]));
    out[index] = divides ? T(total / ranks) : total;
  }
}

void reduce_parts(const Reduction& how, const void* parts, int ranks, size_t count, void* out) {
  with_type(how.type, [&]<class T>(T*) {
    reduce_values(how, static_cast<const T*>(parts), ranks, count, static_cast<T*>(out));
  });
}

double read_scalar(const void* scalar, Type type) {
  return with_type(type, [&]<class T>(T*) { return double(*static_cast<const T*>(scalar)); });
}

}  // namespace sim::nccl
