#include "ops/gemm.h"

namespace weft::ops {

int64_t size_of(Number number) {
  constexpr int64_t kSizes[] = {1, 4, 2, 2, 4, 8, 8, 16};
  return kSizes[static_cast<int>(number)];
}

Gemm Gemm::of(const Matmul& op) {
  const auto number = [](const Tensor& tensor) {
    return tensor.dtype == DType::kBF16 ? Number::kBF16 : Number::kF32;
  };
  const bool of_weights = op.form == MatmulForm::kAtB;
  return {{.m = of_weights ? op.a.cols : op.a.rows,
           .n = op.out.cols,
           .k = op.depth(),
           .a = {op.a.data(), op.a.stride, of_weights},
           .b = {op.b.data(), op.b.stride, op.form == MatmulForm::kABt},
           .c = {op.out.data(), op.out.stride},
           .bias = op.bias.data()},
          number(op.a),
          number(op.out),
          {op.scale, 0},
          {op.accumulate ? 1.0 : 0.0, 0}};
}

Gemm Gemm::single(int64_t index) const {
  const auto pick = [&](const Operand& x, Number type) -> Operand {
    void* matrix = x.host_list != nullptr
                       ? x.host_list[index]
                       : static_cast<std::byte*>(x.first) + index * x.stride * size_of(type);
    return {matrix, x.ld, x.transposed, x.conjugated};
  };
  Gemm one = *this;
  one.count = 1;
  one.a = pick(a, in);
  one.b = pick(b, in);
  one.c = pick(c, out);
  return one;
}

int64_t Gemm::alignment() const {
  uintptr_t bits = 256;
  for (const auto& [x, type] : {std::pair{a, in}, {b, in}, {c, out}}) {
    bits |= reinterpret_cast<uintptr_t>(x.first) | (x.ld | x.stride) * size_of(type);
    for (int64_t i = 0; x.host_list != nullptr && i < count; ++i) {
      bits |= reinterpret_cast<uintptr_t>(x.host_list[i]);
    }
  }
  return static_cast<int64_t>(bits & -bits);
}

}  // namespace weft::ops
