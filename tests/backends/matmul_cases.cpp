// Cases of the matmuls, with their epilogues and adapters.

#include <fmt/core.h>

#include <array>
#include <numeric>

#include "backends/case.h"

namespace weft::test {
namespace {

void add_matmul(DType dtype, Cases& cases) {
  using enum ops::MatmulForm;
  struct Size {
    int64_t m, n, k;
  };
  for (const auto& [m, n, k] : {Size{1, 1, 1},
                                {1, 200, 136},
                                {3, 72, 1032},
                                {5, 7, 3},
                                {67, 1, 40},
                                {130, 67, 259},
                                {264, 136, 200}}) {
    Case& c = cases.emplace_back(fmt::format("{}x{}x{}", m, n, k), dtype);
    c.terms = std::max({m, n, k});
    const Tensor x = c.random(m, k + 8).slice_cols(8, k);
    const Tensor weight = c.random(n, k);
    const Tensor y = c.output(m, n);
    const Tensor grad_y = c.random(m, n);
    const Tensor grad_x = c.output(m, k);
    const Tensor grad_weight = c.random(kF32, n, k);
    c.ops = {
        ops::Matmul{.a = x, .b = weight, .out = y},
        ops::Matmul{.a = x, .b = weight, .out = c.output(kF32, m, n)},
        ops::Matmul{.form = kAB, .a = grad_y, .b = weight, .out = grad_x},
        ops::Matmul{.form = kAtB, .a = grad_y, .b = x, .out = grad_weight, .accumulate = true}};
    c.results = {{y, grad_y}};
    c.gradients = {{x, grad_x}, {weight, grad_weight}};

    Case& added = cases.emplace_back(c.name + " with an addend", dtype);
    added.terms = k;
    added.roundings = 1;  // cuBLAS rounds a matmul to out's type before it adds to it.
    const Tensor a = added.random(m, k);
    const Tensor b = added.random(n, k);
    const Tensor part = added.random(m, n + 8).slice_cols(0, n);
    added.ops = {ops::Matmul{.a = a, .b = b, .out = added.output(m, n), .bias = added.random(1, n)},
                 ops::Matmul{.a = a, .b = b, .out = part, .scale = 0.25F, .accumulate = true}};
  }
  for (const auto& [n, k] : {Shape{5, 7}, {136, 72}, {256, 320}}) {
    Case& c = cases.emplace_back(fmt::format("groups of {}x{}", n, k), dtype);
    c.terms = 320;
    const std::vector<int32_t> starts = {0, 3, 3, 259, 301, 301};
    const Tensor groups = c.integers(starts);
    const Tensor x = c.random(301, k);
    const Tensor weight = c.random(5 * n, k);
    const Tensor y = c.output(301, n);
    const Tensor grad_y = c.random(301, n);
    const Tensor grad_x = c.output(301, k);
    const Tensor grad_weight = c.random(kF32, 5 * n, k);
    c.ops = {ops::Matmul{.a = x, .b = weight, .out = y, .groups = groups},
             ops::Matmul{kABt, x, weight, c.random(301, n), {}, groups, 0.5F, true},
             ops::ColumnSum{grad_y, c.random(kF32, 5, n), groups},
             ops::Matmul{kAB, grad_y, weight, grad_x, {}, groups},
             ops::Matmul{kAtB, grad_y, x, c.output(kF32, 5 * n, k), {}, groups},
             ops::Matmul{kAtB, grad_y, x, grad_weight, {}, groups, 1, true}};
    c.results = {{y, grad_y}};
    c.gradients = {{x, grad_x}, {weight, grad_weight}};

    Case& biased = cases.emplace_back(c.name + " with biases", dtype);
    biased.terms = k;
    biased.roundings = 1;  // Hopper's kernel rounds a matmul before it adds the bias.
    biased.ops = {ops::Matmul{kABt, biased.random(301, k), biased.random(5 * n, k),
                              biased.output(301, n), biased.random(5, n, 10),
                              biased.integers(starts)}};
  }
}

// From 256 rows on, bf16 has a kernel of its own. It has a form for great depths, and the last size
// gives its blocks several tiles each.
void add_fused_matmul(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  using enum ops::MatmulForm;
  for (const auto& [m, n, k] :
       {std::array<int64_t, 3>{5, 7, 3}, {300, 136, 200}, {260, 24, 2056}, {2600, 1800, 8}}) {
    if (m > 1000 && dtype != kBF16) continue;
    for (const int64_t parts : {1, 2}) {
      Case& c = cases.emplace_back(fmt::format("{}x{}x{}x{}", m, parts, n, k), dtype);
      c.terms = std::max(m, k);
      c.roundings = 3;  // LoRA's matmul, the sum, and the sum with its bias; or twice, through a
                        // slope above 1.
      const auto kind = parts == 2 ? kSilu : kGeluTanh;
      const float small = 1 / std::sqrt(static_cast<float>(k));
      const Tensor x = c.random(m, k, small), inner = c.output(m, parts * n);
      ops::ActivationBackward backward = activation_backward(c, kind, c.output(m, n), parts);
      const Tensor lora = m < 1000 ? c.random(m, 72, 0.1F) : Tensor();
      const auto factor = [&](int64_t rows, int64_t cols) {
        return lora ? c.random(rows, cols) : Tensor();
      };
      const Tensor bias = parts == 1 ? c.random(1, n) : Tensor();
      if (bias) backward.grad_in_sum = c.random(kF32, 1, n);
      c.ops = {
          ops::FusedMatmul{{kABt, x, c.random(parts * n, k), inner, bias},
                           lora,
                           factor(parts * n, 72),
                           activation_over(c, kind, inner, parts)},
          ops::FusedMatmul{
              {kAB, x, c.random(k, n), backward.grad_out}, lora, factor(72, n), backward, kAB}};
      if (!lora) continue;
      const Tensor low_rank = lora.slice_cols(0, 16);
      c.ops.emplace_back(ops::FusedMatmul{
          {kABt, x, c.random(n, k), c.output(m, n), bias}, low_rank, c.random(n, 16)});
      c.ops.emplace_back(ops::FusedMatmul{
          {kAB, x, c.random(k, n), c.output(m, n)}, low_rank, c.random(16, n), {}, kAB});
    }
  }
  // With no activation, an H100 takes full tiles for the first size. Each block takes several
  // middle tiles for the second, and several half tiles for the third.
  for (const auto& [m, n] : {Shape{2040, 1736}, {2600, 1544}, {2900, 1288}}) {
    if (dtype != kBF16) continue;
    Case& c = cases.emplace_back(fmt::format("{}x{} with an adapter", m, n), dtype);
    c.terms = 32;
    c.roundings = 3;
    const Tensor x = c.random(m, 16), lora = c.random(m, 8);
    c.ops = {
        ops::FusedMatmul{
            {kABt, x, c.random(n, 16), c.output(m, n), c.random(1, n)}, lora, c.random(n, 8)},
        ops::FusedMatmul{{kAB, x, c.random(16, n), c.output(m, n)}, lora, c.random(8, n), {}, kAB}};
    ops::Matmul adding{kAB, x, c.random(16, n), c.random(m, n)};
    adding.accumulate = true;
    c.ops.emplace_back(ops::FusedMatmul{adding, lora, c.random(8, n), {}, kAB});
  }
}

struct MlpSize {
  ops::Nonlinearity kind;
  int64_t parts, width, inner;
  bool bias = false;
};

// The four matmuls of an MLP under LoRA, and of experts if there are several `sizes`.
void add_mlp(const MlpSize& mlp, const std::vector<int32_t>& sizes, DType dtype, Cases& cases) {
  using enum ops::MatmulForm;
  constexpr int64_t kRank = 16;
  const int64_t count = std::ssize(sizes), width = mlp.width, n = mlp.inner, both = mlp.parts * n;
  Case& c = cases.emplace_back(fmt::format("{} MLPs of kind {}, {}x{}x{}", count,
                                           static_cast<int>(mlp.kind), width, mlp.parts, n),
                               dtype);
  c.terms = std::max(width, both);
  c.roundings = 3;  // As in add_fused_matmul.
  std::vector<int32_t> starts(count + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  const int64_t m = starts.back();
  const Tensor groups = count > 1 ? c.integers(starts) : Tensor();
  // Each term of a result has a deviation of 2, so that many pass the SwiGLU's limit.
  const auto input = [&](int64_t cols) {
    return c.random(m, cols, 2 / std::sqrt(static_cast<float>(cols)));
  };
  const auto stack = [&](int64_t rows, int64_t cols) { return c.random(count * rows, cols); };
  const auto bias = [&](int64_t cols) { return mlp.bias ? c.random(count, cols, 2) : Tensor(); };
  const Tensor x = input(width), low = input(kRank), up = stack(both, width),
               down = stack(width, n);
  const Tensor inner = c.output(m, both);
  ops::ActivationBackward backward = activation_backward(c, mlp.kind, c.output(m, n), mlp.parts, 4);
  if (groups) backward.dots = c.random(kF32, m, 1);
  c.ops = {
      ops::FusedMatmul{{kABt, x, up, inner, bias(both), groups},
                       low,
                       stack(both, kRank),
                       activation_over(c, mlp.kind, inner, mlp.parts)},
      ops::FusedMatmul{
          {kABt, c.random(m, both, 2 / std::sqrt(static_cast<float>(n))).slice_cols(both - n, n),
           down, c.output(m, width), bias(width), groups},
          low,
          stack(width, kRank)},
      ops::FusedMatmul{
          {kAB, x, down, backward.grad_out, {}, groups}, low, stack(kRank, n), backward, kAB},
      ops::FusedMatmul{{kAB, input(both), up, c.output(m, width), {}, groups},
                       low,
                       stack(kRank, width),
                       {},
                       kAB},
      ops::Matmul{kABt, x, stack(2 * kRank, width), c.output(m, 2 * kRank), {}, groups, 0.5F},
      ops::Matmul{kAB,
                  x,
                  stack(width, kRank),
                  c.output(m, 2 * kRank).slice_cols(kRank, kRank),
                  {},
                  groups,
                  0.5F}};
}

// Each of a published model's two sizes, beside a small one that keeps the reference quick.
void add_real_mlps(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  const auto add = [&](const MlpSize& mlp, const std::vector<int32_t>& sizes) {
    add_mlp({mlp.kind, mlp.parts, mlp.width, 136, mlp.bias}, sizes, dtype, cases);
    add_mlp({mlp.kind, mlp.parts, 72, mlp.inner, mlp.bias}, sizes, dtype, cases);
  };
  const std::vector<int32_t> experts = {260, 0, 70, 130};
  add({kGeluTanh, 2, 2304, 9216}, {260});               // Gemma 4
  add({kGeluTanh, 2, 2816, 704}, experts);              // Gemma 4's experts
  add({kClampedSwiglu, 2, 2880, 2880, true}, experts);  // gpt-oss
  add({kRelu2, 1, 2688, 1856}, experts);                // Nemotron
  add({kSilu, 2, 2048, 512}, experts);                  // Qwen3.5's experts
  add_mlp({kSilu, 2, 12352, 8}, {260}, dtype, cases);   // The width of its DeltaNet's projection
}

// The batches of generation, with widths that end within a vector and within a tile.
void add_small_batches(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  for (const int32_t rows : {1, 2, 5, 8, 13, 64}) {
    add_mlp({kSilu, 2, 576, 136}, {rows}, dtype, cases);
    add_mlp({kGeluTanh, 1, 43, 301, true}, {rows}, dtype, cases);
  }
  add_mlp({kClampedSwiglu, 2, 72, 136, true}, {0, 1, 0, 7, 2, 0}, dtype, cases);
}

// Few rows, in a graph. The sizes reach each tile of the thin kernels, with the depth whole and
// split, and with ends that fall within a tile.
void add_decoding_matmuls(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  const auto add = [&](const MlpSize& mlp, const std::vector<int32_t>& sizes) {
    add_mlp(mlp, sizes, dtype, cases);
    Case& c = cases.back();
    c.name += fmt::format(", {} rows in the first", sizes[0]);
    c.is_replayed = true;
    c.ops = {c.ops[0], c.ops[1], c.ops[4]};  // Those of the forward.
  };
  for (const int32_t rows : {1, 8, 13, 32, 61, 100}) {
    if (rows == 1 || rows == 61) add({kSilu, 2, 1024, 3072}, {rows});  // Qwen3-0.6B
    add({kGeluTanh, 2, 72, 8960, true}, {rows});
    add({kRelu2, 1, 2696, 200, true}, {rows});

    Case& c = cases.emplace_back(fmt::format("{} rows", rows), dtype);
    c.terms = 2056;
    c.roundings = 1;  // cuBLAS rounds a matmul to out's type before it adds to it.
    c.is_replayed = true;
    const Tensor x = c.random(rows, 2064).slice_cols(8, 2056), copied = c.output(520, 2056);
    c.ops = {// The matmul must not fetch this weight early.
             ops::Copy{c.random(520, 2056), copied},
             ops::Matmul{.a = x, .b = copied, .out = c.output(rows, 520)},
             ops::Matmul{.a = x,
                         .b = copied,
                         .out = c.random(rows, 528).slice_cols(0, 520),
                         .scale = 0.25F,
                         .accumulate = true}};
    if (rows != 1 && rows != 13) continue;
    c.ops.emplace_back(ops::Matmul{.a = x.slice_cols(0, 24),  // A head, in several waves of tiles.
                                   .b = c.random(100260, 24),
                                   .out = c.output(kF32, rows, 100260),
                                   .bias = c.random(kF32, 1, 100260)});
  }
  add({kSilu, 2, 4096, 2056}, {9});  // Large enough for two blocks on each multiprocessor.
  std::vector<int32_t> experts(128);
  for (const int chosen : {3, 4, 40, 127}) experts[chosen] = 1;
  add({kSilu, 2, 264, 72}, experts);
  add({kSilu, 2, 2048, 768}, {1, 0, 0, 9, 1});  // Qwen3-30B-A3B's experts
  add({kClampedSwiglu, 2, 2880, 136, true}, {17, 0, 3, 35, 0});
}

// Groups that are empty, end within a tile, or fill several; and more tiles than a GPU has blocks.
void add_fused_groups(DType dtype, Cases& cases) {
  using enum ops::MatmulForm;
  constexpr std::array kSizes = {0, 1, 300, 64, 0, 129, 7};
  for (const auto& [count, n, k] :
       {std::array<int64_t, 3>{7, 136, 72}, {98, 8, 24}, {4, 1160, 136}, {3, 8, 136}}) {
    std::vector<int32_t> starts = {0};
    for (int64_t g = 0; g < count; ++g) starts.push_back(starts.back() + kSizes[g % kSizes.size()]);
    const int64_t m = starts.back();
    Case& c = cases.emplace_back(fmt::format("{} groups of {}x{}", count, n, k), dtype);
    c.terms = 300;
    c.roundings = 2;  // The matmul, through a slope above 1.
    const Tensor groups = c.integers(starts), x = c.random(m, k, 0.125F);
    const auto kind = ops::Nonlinearity::kSilu;
    const Tensor inner = c.output(m, 2 * n), hidden = c.output(m, n);
    c.ops = {
        ops::FusedMatmul{.matmul = {kABt, x, c.random(count * 2 * n, k), inner, {}, groups},
                         .epilogue = activation_over(c, kind, inner, 2)},
        ops::FusedMatmul{.matmul = {kAB, x, c.random(count * k, n), hidden, {}, groups},
                         .epilogue = activation_backward(c, kind, hidden, 2)},
        ops::Matmul{kAtB, c.random(m, n), x, c.random(kF32, count * n, k), {}, groups, 1, true},
        ops::Matmul{kAtB,
                    x,
                    c.random(m, 2 * n).slice_cols(n, n),
                    c.output(kF32, count * k, n),
                    {},
                    groups}};
  }
  using enum ops::Nonlinearity;
  for (const MlpSize& mlp : {MlpSize{kGeluTanh, 2, 24, 136},
                             {kClampedSwiglu, 2, 24, 136, true},
                             {kRelu2, 1, 24, 264, true}})
    add_mlp(mlp, {kSizes.begin(), kSizes.end()}, dtype, cases);
}

ops::Rounding rounding_of(Case& c, const Tensor& matrix, DType type, float last_scale,
                          bool transposes) {
  return {{c.output(type, matrix.rows, matrix.cols),
           transposes ? c.output(type, matrix.cols, round_up(matrix.rows, 16)) : Tensor(),
           c.output(kF32, 1, 1)},
          c.floats({last_scale})};
}

// An MLP's activation over [rows, cols], both ways: as under LoRA if it `keeps`, and otherwise as
// when all is trained.
std::pair<ops::Fp8Activation, ops::Fp8ActivationBackward> fp8_activations(
    Case& c, Shape shape, std::pair<ops::Nonlinearity, int64_t> kind, bool keeps,
    float last_scale) {
  const auto [rows, cols] = shape;
  const int64_t both = kind.second * cols;
  const Tensor in = c.random(rows, both), out = c.output(rows, cols), room = c.output(rows, both);
  const ops::Quantized slopes{.values = c.random(kE4M3, rows, both, 32),
                              .scale = c.floats({0x1p-5F})};
  c.unspecified.push_back(in);
  return {
      {{kind.first, in, out},
       rounding_of(c, out, kE4M3, last_scale, !keeps),
       rounding_of(c, in, kE4M3, 0x1p-6F, false),
       keeps},
      {c.random(rows, cols), slopes, room, rounding_of(c, room, kE5M2, last_scale, !keeps), keeps}};
}

constexpr std::pair<ops::Nonlinearity, int64_t> kUsualActivations[] = {
    {ops::Nonlinearity::kSilu, 2},
    {ops::Nonlinearity::kGeluTanh, 1},
    {ops::Nonlinearity::kGeluTanh, 2},
    {ops::Nonlinearity::kClampedSwiglu, 2},
    {ops::Nonlinearity::kRelu2, 1}};

// A layer's two matmuls in fp8, with adapters. On Hopper the first two sizes take the two kinds of
// block, with depths that end within a stage, and the rest each width of tile.
void add_fused_fp8(Cases& cases) {
  using enum ops::MatmulForm;
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{300, 272, 208},
                                {260, 16, 4112},
                                {2040, 1736, 16},
                                {2600, 1544, 16}}) {
    Case& c = cases.emplace_back(fmt::format("fused {}x{}x{}", m, n, k), kBF16);
    c.terms = k;
    c.roundings = 4;  // As in add_fused_matmul, and the matrix units' sums.
    const Tensor a_scale = c.floats({0x1p-5F}),
                 b_scale = c.floats({0x1p-5F / std::sqrt(static_cast<float>(k))});
    const auto matmul = [&, depth = k](DType type, const Tensor& out, bool adds = false) {
      return ops::Matmul{kABt,
                         c.random(type, out.rows, depth, 32),
                         c.random(kE4M3, out.cols, depth, 32),
                         out,
                         {},
                         {},
                         1,
                         adds,
                         a_scale,
                         b_scale};
    };
    const Tensor low = c.random(m, 24, 0.2F), a = c.random(24, n);
    c.ops = {ops::FusedMatmul{matmul(kE4M3, c.output(m, n)), low, c.random(n, 24)},
             ops::FusedMatmul{matmul(kE5M2, c.output(m, n)), low, a, {}, kAB},
             ops::FusedMatmul{matmul(kE5M2, c.random(m, n), true), low, a, {}, kAB}};
    if (m > 1000) continue;
    for (const auto& kind : std::span(kUsualActivations, 2)) {
      for (const bool keeps : {false, true}) {
        // The first scale is wrong, and the second is right for the gradients.
        const auto [forward, backward] =
            fp8_activations(c, {m, n}, kind, keeps, keeps ? 0 : 0x1p-8F);
        ops::Matmul up = matmul(kE4M3, forward.plain.in);
        if (kind.second == (keeps ? 2 : 1)) up.bias = c.random(1, up.out.cols, 0.2F);
        c.ops.emplace_back(ops::FusedMatmul{up, low, c.random(up.out.cols, 24), forward});
        c.ops.emplace_back(
            ops::FusedMatmul{matmul(kE5M2, backward.grad_out), low, a, backward, kAB});
      }
    }
  }
}

void add_fp8(DType dtype, Cases& cases) {
  if (dtype != kBF16) return;
  add_fused_fp8(cases);
  Case& turned = cases.emplace_back("only the transpose", kBF16);
  for (const DType type : {kE4M3, kE5M2}) {
    const Tensor in = turned.random(260, 272);
    ops::Quantize op{in, rounding_of(turned, in, type, 0, true)};
    op.to.out.values = {};
    turned.ops.emplace_back(op);
  }
  for (const auto& [rows, cols] : {Shape{1, 16}, {37, 48}, {260, 272}}) {
    // None yet, one that would clip, right ones for each type, one that is too coarse, and that of
    // an overflow.
    for (const float last_scale : {0.0F, 0x1p-30F, 0x1p-6F, 0x1p-8F, 64.0F, INFINITY}) {
      Case& c = cases.emplace_back(fmt::format("{}x{} from {}", rows, cols, last_scale), kBF16);
      for (const DType type : {kE4M3, kE5M2}) {
        for (const bool may_keep : {false, true}) {
          const Tensor in = c.random(rows, cols, may_keep ? 0.3F : 1);
          ops::Quantize op{in, rounding_of(c, in, type, last_scale, true)};
          op.to.may_keep_scale = may_keep;
          c.ops.emplace_back(op);
        }
        const Tensor half = c.random(rows, 2 * cols).slice_cols(cols, cols);
        c.ops.emplace_back(ops::Quantize{half, rounding_of(c, half, type, last_scale, true),
                                         c.random(kF32, rows, 1)});
      }
      // What a wrong scale does is the same for all activations.
      for (const auto& kind : std::span(kUsualActivations).first(last_scale == 0 ? 5 : 2)) {
        for (const bool keeps : {false, true}) {
          const auto [forward, backward] =
              fp8_activations(c, {rows, cols}, kind, keeps, last_scale);
          c.ops.insert(c.ops.end(), {forward, backward});
        }
      }
    }
    Case& c = cases.emplace_back(fmt::format("matmul of {}x{}", rows, cols), kBF16);
    c.terms = cols;
    c.roundings = 1;  // The matrix units' sums keep fewer bits than fp32's, and more than bf16's.
    const Tensor b = c.random(kE4M3, 80, cols, 50), a_scale = c.floats({0x1p-3F}),
                 b_scale = c.floats({0x1p-7F});
    for (const DType type : {kE4M3, kE5M2}) {
      const Tensor a = c.random(type, rows, cols, 50);
      const auto form = ops::MatmulForm::kABt;
      c.ops.emplace_back(ops::Matmul{
          form, a, b, c.output(rows, 80), c.random(1, 80), {}, 1, false, a_scale, b_scale});
      c.ops.emplace_back(
          ops::Matmul{form, a, b, c.random(rows, 80), {}, {}, 1, true, a_scale, b_scale});
      c.ops.emplace_back(
          ops::Matmul{form, a, b, c.random(kF32, rows, 80), {}, {}, 1, true, a_scale, b_scale});
    }
  }
}

// A layer's adapters, with a module among them that has none. Hopper's kernel takes all but the
// first and the last size, and gives its blocks several tiles each for the largest.
void add_low_rank(DType dtype, Cases& cases) {
  struct Size {
    int64_t tokens, rank;
    std::vector<int64_t> outputs;
  };
  for (const auto& [tokens, rank, outputs] : {Size{7, 3, {5, 9}},
                                              {1, 8, {8}},
                                              {333, 16, {520, 72, 264}},
                                              {130, 32, {256, 32, 32, 40}},
                                              {70, 24, {1032, 8}},
                                              {9000, 8, {264, 264}},
                                              {40, 64, {72}}}) {
    if (tokens > 1000 && dtype != kBF16) continue;
    Case& c = cases.emplace_back(fmt::format("{} tokens at rank {}", tokens, rank), dtype);
    const int64_t all = std::reduce(outputs.begin(), outputs.end(), int64_t{8}),
                  ranks = rank * std::ssize(outputs);
    c.terms = std::max(tokens, all);
    ops::LowRankBackward op{.grad_out = c.random(tokens, all + 8).slice_cols(8, all),
                            .b = c.output(all, ranks),
                            .low_rank = c.random(tokens, ranks + 8).slice_cols(8, ranks),
                            .scale = 1.5F};
    c.ops = {ops::Fill{op.b}};
    int64_t first = 8;
    for (const int64_t count : outputs) {
      const int64_t first_rank = rank * std::ssize(op.blocks);
      c.ops.emplace_back(ops::Copy{c.random(count, rank),
                                   op.b.slice_rows(first, count).slice_cols(first_rank, rank)});
      op.blocks.push_back({first, first_rank, c.random(kF32, count, rank)});
      first += count;
    }
    c.ops.emplace_back(op);
    // A's gradient.
    const Tensor low_rank = c.random(tokens, ranks).slice_cols(0, ranks > 48 ? rank : ranks);
    c.ops.emplace_back(ops::Matmul{.form = ops::MatmulForm::kAtB,
                                   .a = low_rank,
                                   .b = op.grad_out,
                                   .out = c.random(kF32, low_rank.cols, all),
                                   .accumulate = true});
  }
}

// Adapters on experts, at a rank that packs and at one that doesn't.
void add_experts_adapters(DType dtype, Cases& cases) {
  using enum ops::MatmulForm;
  constexpr int64_t kExperts = 5, kRows = 400, kInputs = 72, kOutputs = 48;
  for (const int64_t rank : {3, 16}) {
    Case& c = cases.emplace_back(fmt::format("rank {}", rank), dtype);
    c.terms = 300;
    c.roundings = 3;  // LoRA's matmul, the sum, and the sum with its bias.
    const Tensor groups = c.integers({0, 0, 1, 301, 301, kRows});
    const Tensor x = c.random(kRows, kInputs), grad = c.random(kRows, kOutputs);
    const Tensor weight = c.random(kExperts * kOutputs, kInputs), low = c.random(kRows, rank);
    const Tensor a = c.random(kExperts * rank, kInputs), b = c.random(kExperts * kOutputs, rank);
    c.ops = {
        ops::Matmul{kABt, x, a, c.output(kRows, rank), {}, groups, 1.5F},
        ops::LowRankBackward{
            grad, b, c.random(kRows, rank), {{0, 0, c.random(kF32, b.rows, rank)}}, 1.5F, groups},
        ops::Matmul{kAtB, low, x, c.random(kF32, a.rows, kInputs), {}, groups, 1, true},
        ops::FusedMatmul{
            {kABt, x, weight, c.output(kRows, kOutputs), c.random(kExperts, kOutputs), groups},
            low,
            b},
        ops::FusedMatmul{
            {kAB, grad, weight, c.output(kRows, kInputs), {}, groups}, low, a, {}, kAB},
        // A router's logits may be fp32.
        ops::FusedMatmul{{kABt, x, weight, c.output(kF32, kRows, b.rows)}, low, b}};
  }
}

void add_dropout_and_dora(DType dtype, Cases& cases) {
  for (const auto& [rows, cols] : {Shape{1, 1}, {7, 13}, {300, 64}, {33, 2056}}) {
    Case& c = cases.emplace_back(fmt::format("{}x{}", rows, cols), dtype);
    c.terms = std::max(rows, cols);
    const Tensor in = c.random(rows, cols), scales = c.random(kF32, 1, cols);
    const Tensor slice = c.random(rows, 2 * cols).slice_cols(cols, cols);
    const int64_t rank = std::min<int64_t>(cols, 40);
    c.ops = {ops::Dropout{in, c.output(rows, cols), {5}, 0.3F, int64_t{1} << 33, cols + 3},
             ops::Dropout{slice, c.random(rows, cols), {6}, 0.5F, 0, cols, true},
             ops::AdaptedNorms{in, c.random(rows, rank, 0.1F), c.random(kF32, rows, rank),
                               c.random(kF32, rank, rank), c.output(kF32, 1, rows), 1.5F},
             ops::DoraGains{c.floats({2, -1, 3}), c.floats({5, 0.25F, 0}), c.output(kF32, 1, 3),
                            c.output(kF32, 1, 3)},
             ops::ScaleColumns{in, scales, c.random(1, cols), c.output(kF32, rows, cols), 1},
             ops::ScaleColumns{in, scales, {}, c.random(rows, cols), 0, true},
             ops::ColumnDots{in, slice, scales, c.random(kF32, 1, cols)}};
  }
}

}  // namespace

std::vector<CaseFamily> matmul_cases() {
  return {{"matmul", add_matmul},
          {"fused_matmul", add_fused_matmul},
          {"fused_groups", add_fused_groups},
          {"small_batches", add_small_batches},
          {"fp8", add_fp8},
          packed_matmuls(),
          {"low_rank", add_low_rank},
          {"experts_adapters", add_experts_adapters},
          {"dropout_and_dora", add_dropout_and_dora}};
}

CaseFamily real_mlps() { return {"real_mlps", add_real_mlps}; }
CaseFamily decoding_matmuls() { return {"decoding_matmuls", add_decoding_matmuls}; }

}  // namespace weft::test
