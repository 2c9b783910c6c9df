#pragma once

// A matmul of a few rows that reads its weight in four or eight bits, as generation needs.

#include "kernels/launch.h"
#include "ops/device_kind.h"
#include "ops/matmul.h"
#include "ops/packed_weight.h"

namespace weft::ops {

// `matmul`, in the form kABt, with `weight` in place of its absent `b`. The weight's values are
// rounded to a's type, so the result is that of Unpack and Matmul.
struct PackedMatmul {
  Matmul matmul;
  PackedWeight weight;

  // Whether it should be run in place of those two. The portable kernel decodes a group's weight
  // for each of its rows, which up to this bound is no more than Unpack decodes. The CPU's kernel
  // decodes it once.
  bool pays_on(const DeviceKind& kind) const {
    return matmul.a.rows <= matmul.group_count() * (kind.is_host ? 32 : 1);
  }

  Signature signature() {
    require(matmul.form == MatmulForm::kABt && !matmul.b && weight.cols == matmul.a.cols &&
                weight.rows == matmul.group_count() * matmul.out.cols,
            "packed_matmul: the weight must take the place of `b` in a forward matmul");
    Signature whole = matmul.signature();
    whole.name = "packed_matmul";
    std::erase_if(whole.arguments, [](const Argument& argument) { return argument.name == "b"; });
    weight.add_to(whole);
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

// A team computes one value of the result.
template <class Launcher>
void launch(Launcher& launcher, const ops::PackedMatmul& op) {
  const ops::Matmul& matmul = op.matmul;
  const PackedWeightView weight(op.weight);
  const View out = matmul.out, bias = matmul.bias;
  const TypedView<int32_t> starts = matmul.groups;
  const int64_t n = matmul.out.cols, k = matmul.a.cols, groups = matmul.group_count();
  const bool rounds = matmul.a.dtype == DType::kBF16, accumulates = matmul.accumulate;
  const float scale = matmul.scale;
  for_each_row(launcher, matmul.out.size(), k, {matmul.a},
               [=] WEFT_DEVICE(auto team, int64_t index, auto a) {
                 constexpr int kWidth = decltype(a)::kWidth;
                 const int64_t r = index / n, c = index % n;
                 int64_t group = 0;  // The last that starts at or before the row.
                 for (int64_t end = groups; end - group > 1;) {
                   const int64_t middle = (group + end) / 2;
                   (starts[middle] <= r ? group : end) = middle;
                 }
                 const float sum = team.sum(static_cast<int>(k / kWidth), [&](int64_t i) {
                   Floats<kWidth> values = weight.load<kWidth>(group * n + c, i * kWidth);
                   for (int j = 0; j < kWidth && rounds; ++j) values[j] = BFloat16(values[j]);
                   return (values * a.load(r, i * kWidth)).sum();
                 });
                 if (!team.leads()) return;
                 out.put(r, c,
                         scale * sum + (bias ? bias(group, c) : 0) + (accumulates ? out(r, c) : 0));
               });
}

}  // namespace weft::kernels
