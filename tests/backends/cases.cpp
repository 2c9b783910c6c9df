// Every operation, at odd sizes and at the aligned ones that fast paths take.

#include <fmt/core.h>

#include <array>
#include <numeric>

#include "backends/case.h"

namespace weft::test {
namespace {

using enum DType;
using Cases = std::deque<Case>;
using Shape = std::pair<int64_t, int64_t>;

void add_rows(DType dtype, Cases& cases) {
  for (const auto& [rows, cols] : {Shape{1, 1}, {7, 13}, {300, 64}, {33, 2056}}) {
    Case& c = cases.emplace_back(fmt::format("{}x{}", rows, cols), dtype);
    c.terms = rows;
    const Tensor in = c.random(rows, cols);
    const Tensor index = c.random_integers(rows, -1, 9);  // Both ends lie outside the table.
    const Tensor table = c.random(9, cols);
    const Tensor scaled = c.random(rows, cols);
    c.ops = {
        ops::Fill{c.output(rows, cols), 1.5F},
        ops::Fill{c.output(rows, cols)},
        ops::FillNormal{c.output(rows, cols), {5}, 0.02F, int64_t{1} << 33, cols + 3},
        ops::Copy{in, c.output(kF32, rows, cols)},
        ops::Copy{c.random(kF32, rows, cols), c.output(rows, cols)},
        ops::Copy{in, c.random(rows, 2 * cols).slice_cols(cols, cols), true},
        ops::Copy{in, c.random(kF32, rows, cols), true, -0.3F},
        ops::Copy{scaled, scaled, false, 27.7F},
        ops::Multiply{in, c.random(rows, 2 * cols).slice_cols(cols, cols), c.output(rows, cols)},
        ops::RepeatRows{c.random(rows, 2 * cols).slice_cols(cols, cols), c.output(3 * rows, cols)},
        ops::GatherRows{table, index, c.output(rows, cols)},
        ops::GatherRows{table, index, c.random(rows, cols), true},
        ops::ScatterRows{in, index, c.random(kF32, 9, cols)},
        ops::ColumnSum{in, c.random(kF32, 1, cols)}};
  }
  for (const int64_t count : {1, 1000, 300001, 300008}) {
    Case& c = cases.emplace_back(fmt::format("sum of {}", count), dtype);
    c.terms = count;
    const Tensor in = c.random(kF32, 1, count);
    c.ops = {ops::Sum{in, c.floats({1000})}, ops::Sum{in, c.floats({3}), true}};
  }
}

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

void add_norm(DType dtype, Cases& cases) {
  for (const auto kind : {ops::NormKind::kLayer, ops::NormKind::kRms}) {
    for (const auto& [rows, cols] :
         {Shape{1, 5}, {9, 67}, {1100, 64}, {70, 768}, {5, 1536}, {9, 4096}, {3, 16392}}) {
      const bool layer = kind == ops::NormKind::kLayer;
      Case& c =
          cases.emplace_back(fmt::format("{} {}x{}", layer ? "layer" : "rms", rows, cols), dtype);
      c.terms = std::max(rows, cols);
      c.roundings = 1;  // The backward reads `sum`, which two back ends may round apart.
      const Tensor in = c.random(rows, cols, 2);
      const Tensor weight = c.random(1, cols);
      const Tensor bias = layer ? c.random(1, cols) : Tensor();
      const float offset = rows % 2 == 0 ? 0 : 1;
      const ops::Norm fused{kind,
                            1e-5F,
                            in,
                            c.random(rows, cols),
                            c.output(rows, cols),
                            weight,
                            bias,
                            c.output(rows, cols),
                            c.output(kF32, rows, 2),
                            offset};
      const ops::NormBackward backward{.kind = kind,
                                       .in = fused.sum,
                                       .weight = weight,
                                       .stats = fused.stats,
                                       .grad_out = c.random(rows, cols),
                                       .grad_residual = c.random(rows, cols),
                                       .grad_in = c.output(rows, cols),
                                       .grad_weight = c.random(kF32, 1, cols),
                                       .grad_bias = layer ? c.random(kF32, 1, cols) : Tensor(),
                                       .grad_in_sum = c.random(kF32, 1, cols),
                                       .weight_offset = offset};
      const Tensor stats = c.output(kF32, rows, 2);
      const Tensor in_place = c.random(rows, cols);
      c.ops = {fused, backward,
               ops::Norm{kind, 0.1F, in, {}, {}, weight, {}, c.output(rows, cols), stats},
               ops::NormBackward{kind, in, weight, stats, in_place, {}, in_place}};
      c.results = {{fused.out, backward.grad_out}, {fused.sum, backward.grad_residual}};
      c.gradients = {{in, backward.grad_in}, {weight, backward.grad_weight}};
      if (layer) c.gradients.push_back({bias, backward.grad_bias});
    }
  }
}

void add_activation(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  for (const auto kind : {kGeluTanh, kGelu, kSilu, kRelu, kSigmoid, kRelu2, kClampedSwiglu}) {
    for (const int64_t parts : {1, 2}) {
      for (const auto& [rows, cols] : {Shape{3, 1}, {5, 37}, {70, 520}}) {
        Case& c = cases.emplace_back(
            fmt::format("kind {} {}x{}x{}", static_cast<int>(kind), rows, parts, cols), dtype);
        c.terms = rows;
        const Tensor in = c.random(rows, parts * cols, 3);
        const Tensor out = c.output(rows, cols);
        const Tensor grad_out = c.random(rows, cols);
        const Tensor grad_in = c.output(rows, parts * cols);
        // Out to where exponentials overflow. 1 - sigmoid has an absolute error, so the bound needs
        // some values that aren't saturated, and the smallest shape would have none.
        const Tensor far_in = c.random(rows, parts * cols, cols > 1 ? 60 : 1);
        const Tensor reused = c.random(rows, cols);
        c.ops = {ops::Activation{kind, in, out},
                 ops::ActivationBackward{kind, in, grad_out, grad_in},
                 ops::ActivationBackward{kind, far_in, reused, far_in, reused,
                                         c.random(kF32, 1, parts * cols)}};
        if (kind == kRelu || kind == kClampedSwiglu) continue;  // Differences fail at corners.
        c.results = {{out, grad_out}};
        c.gradients = {{in, grad_in}};
      }
    }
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
      const Tensor saved = c.random(m, parts * n), hidden = c.output(m, n);
      const Tensor lora = m < 1000 ? c.random(m, 72, 0.1F) : Tensor();
      const auto factor = [&](int64_t rows, int64_t cols) {
        return lora ? c.random(rows, cols) : Tensor();
      };
      const Tensor bias = parts == 1 ? c.random(1, n) : Tensor(),
                   sums = bias ? c.random(kF32, 1, n) : Tensor();
      c.ops = {ops::FusedMatmul{{kABt, x, c.random(parts * n, k), inner, bias},
                                lora,
                                factor(parts * n, 72),
                                ops::Activation{kind, inner, c.output(m, n)}},
               ops::FusedMatmul{{kAB, x, c.random(k, n), hidden},
                                lora,
                                factor(72, n),
                                ops::ActivationBackward{kind, saved, hidden, saved, hidden, sums},
                                kAB}};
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
  const Tensor inner = c.output(m, both), saved = c.random(m, both, 4), hidden = c.output(m, n);
  c.ops = {ops::FusedMatmul{{kABt, x, up, inner, bias(both), groups},
                            low,
                            stack(both, kRank),
                            ops::Activation{mlp.kind, inner, c.output(m, n)}},
           ops::FusedMatmul{{kABt, input(n), down, c.output(m, width), bias(width), groups},
                            low,
                            stack(width, kRank)},
           ops::FusedMatmul{{kAB, x, down, hidden, {}, groups},
                            low,
                            stack(kRank, n),
                            ops::ActivationBackward{mlp.kind, saved, hidden, saved, hidden},
                            kAB},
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

// Groups that are empty, end within a tile, or fill several; and more tiles than a GPU has blocks.
void add_fused_groups(DType dtype, Cases& cases) {
  using enum ops::MatmulForm;
  constexpr std::array kSizes = {0, 1, 300, 64, 0, 129, 7};
  for (const auto& [count, n, k] : {std::array<int64_t, 3>{7, 136, 72}, {98, 8, 24}}) {
    std::vector<int32_t> starts = {0};
    for (int64_t g = 0; g < count; ++g) starts.push_back(starts.back() + kSizes[g % kSizes.size()]);
    const int64_t m = starts.back();
    Case& c = cases.emplace_back(fmt::format("{} groups of {}x{}", count, n, k), dtype);
    c.terms = 300;
    c.roundings = 2;  // The matmul, through a slope above 1.
    const Tensor groups = c.integers(starts), x = c.random(m, k, 0.125F);
    const Tensor inner = c.output(m, 2 * n), saved = c.random(m, 2 * n), hidden = c.output(m, n);
    const auto kind = ops::Nonlinearity::kSilu;
    c.ops = {
        ops::FusedMatmul{.matmul = {kABt, x, c.random(count * 2 * n, k), inner, {}, groups},
                         .epilogue = ops::Activation{kind, inner, c.output(m, n)}},
        ops::FusedMatmul{.matmul = {kAB, x, c.random(count * k, n), hidden, {}, groups},
                         .epilogue = ops::ActivationBackward{kind, saved, hidden, saved, hidden}},
        ops::Matmul{kAtB, c.random(m, n), x, c.random(kF32, count * n, k), {}, groups, 1, true}};
  }
  using enum ops::Nonlinearity;
  for (const MlpSize& mlp : {MlpSize{kGeluTanh, 2, 24, 136},
                             {kClampedSwiglu, 2, 24, 136, true},
                             {kRelu2, 1, 24, 264, true}})
    add_mlp(mlp, {kSizes.begin(), kSizes.end()}, dtype, cases);
}

void add_fp8(DType dtype, Cases& cases) {
  using enum ops::Nonlinearity;
  if (dtype != kBF16) return;
  for (const auto& [rows, cols] : {Shape{1, 16}, {37, 48}, {260, 272}}) {
    // None yet, one that would clip, right ones for each type, and one that is too coarse.
    for (const float last_scale : {0.0F, 0x1p-30F, 0x1p-6F, 0x1p-8F, 64.0F}) {
      Case& c = cases.emplace_back(fmt::format("{}x{} from {}", rows, cols, last_scale), kBF16);
      const auto round = [&, count = rows](const ops::Pointwise& prologue, const Tensor& in,
                                           bool keeps, DType type) {
        const Tensor transposed =
            keeps && prologue.index() > 0 ? Tensor() : c.output(type, in.cols, round_up(count, 16));
        c.ops.emplace_back(
            ops::Quantize{prologue,
                          in,
                          keeps,
                          c.floats({last_scale}),
                          {c.output(type, count, in.cols), transposed, c.output(kF32, 1, 1)}});
      };
      for (const DType type : {kE4M3, kE5M2}) round({}, c.random(rows, cols), true, type);
      for (const auto& [kind, parts] : {std::pair(kSilu, int64_t{2}),
                                        {kGeluTanh, 1},
                                        {kGeluTanh, 2},
                                        {kClampedSwiglu, 2},
                                        {kRelu2, 1}}) {
        // What a wrong scale does is the same for all activations.
        if (kind != (parts == 2 ? kSilu : kGeluTanh) && last_scale != 0) continue;
        for (const bool keeps : {false, true}) {
          const Tensor out = c.output(rows, cols), in = c.random(rows, parts * cols),
                       grad = c.random(rows, cols);
          round(ops::Activation{kind, c.random(rows, parts * cols), out}, out, keeps, kE4M3);
          round(ops::ActivationBackward{kind, in, grad, in, keeps ? grad : Tensor()}, in, keeps,
                kE5M2);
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

void add_rope(DType dtype, Cases& cases) {
  struct Head {
    int64_t dim, rotated = dim, first = 0;
    bool adjacent = false;
  };
  for (const bool normed : {false, true}) {
    for (const auto& [dim, rotated, first, adjacent] : {Head{2},
                                                        {6},
                                                        {64},
                                                        {80},
                                                        {128},
                                                        {250},
                                                        {256},
                                                        {528},
                                                        {64, 16},
                                                        {32, 32, 0, true},
                                                        {192, 64, 128, true},
                                                        {11, 4, 3}}) {
      Case& c =
          cases.emplace_back(fmt::format("{} of {} from {}{}{}", rotated, dim, first,
                                         adjacent ? " adjacent" : "", normed ? " normed" : ""),
                             dtype);
      const float offset = dim == 64 || dim == 6 ? 1 : 0;
      const int64_t tokens = dim == 128 ? 1501 : 37;  // Then a GPU's blocks take several turns.
      const ops::Heads heads{.query_heads = 4, .kv_heads = 2, .dim = dim};
      c.terms = 4 * tokens;
      const Tensor in = c.random(tokens, 8 * dim).slice_cols(0, 6 * dim);
      const auto weight = [&](DType type) { return normed ? c.random(type, 1, dim) : Tensor(); };
      const ops::Rope rope{heads,
                           0.1F,
                           in,
                           c.output(tokens, 6 * dim),
                           c.random_integers(tokens, 0, 19),
                           c.random(kF32, 20, rotated),
                           weight(dtype),
                           weight(dtype),
                           offset,
                           first,
                           adjacent};
      ops::Rope in_place = rope;
      in_place.in = in_place.out = c.random(tokens, 8 * dim).slice_cols(0, 6 * dim);
      const Tensor grad_out = c.random(tokens, 6 * dim);
      const ops::RopeBackward backward{
          heads,          0.1F,          c.output(tokens, 8 * dim).slice_cols(0, 6 * dim),
          rope.positions, rope.angles,   normed ? in : Tensor(),
          rope.q_weight,  rope.k_weight, weight(kF32),
          weight(kF32),   offset,        first,
          adjacent};
      c.ops = {rope, in_place, ops::Copy{grad_out, backward.grad}, backward};
      c.results = {{rope.out, grad_out}};
      c.gradients = {{in, backward.grad}};
      if (normed) c.gradients.push_back({rope.q_weight, backward.grad_q_weight});
      if (normed) c.gradients.push_back({rope.k_weight, backward.grad_k_weight});
    }
  }
}

struct Qkv {
  Qkv(const Tensor& all, const ops::Heads& heads)
      : q(all.slice_cols(0, heads.query_width())),
        k(all.slice_cols(q.cols, heads.kv_width())),
        v(all.slice_cols(q.cols + k.cols, heads.value_width())) {}
  Tensor q, k, v;
};

Case& add_case_for(const ops::Heads& heads, DType dtype, Cases& cases) {
  return cases.emplace_back(fmt::format("#{}: {}/{} heads of {} and {}, window {}, cap {}",
                                        cases.size(), heads.query_heads, heads.kv_heads, heads.dim,
                                        heads.v_dim(), heads.window, heads.cap),
                            dtype);
}

void add_attention(DType dtype, Cases& cases) {
  struct Batch {
    ops::Heads heads;
    std::vector<int32_t> lengths;
    bool normed = false;  // After their norm, q and k have another stride than their gradients.
    bool has_sinks = false;
  };
  const Batch shapes[] = {
      {{1, 1, 2, 0, 0.7F}, {3}},
      {{3, 1, 6, 4, 0.4F}, {5, 1, 11}},
      {{2, 2, 64, 0, 0.125F}, {128, 128}},
      {{4, 2, 64, 0, 0.125F}, {1, 300, 70, 33, 2}},
      {{4, 1, 128, 50, 0.09F}, {131, 131}},
      {{2, 1, 16, 70, 0.25F}, {280, 9}},
      {{4, 2, 128, 0, 0.09F}, {70, 150, 44}, true},
      {{2, 2, 64, 0, 0.125F}, {70, 150, 44}, true},
      {{4, 2, 128, 0, 0.09F}, {64, 64, 64}, true},
      {{4, 2, 24, 0, 0.2F}, {30, 41}, true},
      {{2, 2, 260, 0, 0.06F}, {40, 7}},
      {{2, 1, 5, 0, 0.9F, 1.5F}, {7, 3}},
      {{2, 2, 5, 4, 0.5F, 0, 3}, {9, 2}},
      {{4, 2, 3, 5, 0.6F, 2, 7}, {1, 12}, false, true},
      {{8, 1, 64, 20, 0.125F}, {64, 64}, false, true},
      {{4, 2, 64, 0, 0.125F}, {1, 90, 33}, true, true},
      {{2, 1, 256, 40, 0.0625F, 2}, {70, 31}},
      {{2, 2, 192, 0, 0.07F, 0, 128}, {66, 17}},
      {{2, 2, 192, 0, 0.07F, 0, 128}, {64}},
      {{2, 1, 512, 0, 0.04F}, {5, 67}, true},
      {{2, 2, 96, 0, 0.1F}, {64}},
      {{1, 1, 16, 500, 0.25F}, {600}}};  // Queries 512 to 524 see none of the CPU's second tile.
  for (const auto& [heads, lengths, normed, has_sinks] : shapes) {
    Case& c = add_case_for(heads, dtype, cases);
    const ops::Sequences sequences = c.sequences(lengths);
    const int64_t tokens = sequences.host.back();
    const int64_t width = heads.query_width() + heads.cache_width();
    c.terms = std::max(heads.dim, sequences.longest());
    c.roundings =
        3;  // The probabilities, the output that the backward reads, the scores' gradient.
    Qkv in(c.random(tokens, width), heads);
    if (normed) {
      const Tensor both = c.random(tokens, in.q.cols + in.k.cols);
      in.q = both.slice_cols(0, in.q.cols);
      in.k = both.slice_cols(in.q.cols, in.k.cols);
    }
    const Qkv grad(c.output(tokens, width), heads);
    const Tensor out = c.output(tokens, heads.out_width());
    const Tensor grad_out = c.random(tokens, out.cols);
    const Tensor lse = c.output(kF32, tokens, heads.query_heads);
    const Tensor sinks = has_sinks ? c.random(1, heads.query_heads, 2) : Tensor();
    const Tensor grad_sinks =
        has_sinks ? c.floats(std::vector<float>(heads.query_heads)) : Tensor();
    c.ops = {
        ops::Attention{heads, sequences, in.q, in.k, in.v, out, lse, sinks},
        ops::Attention{heads, sequences, in.q, in.k, in.v, c.output(tokens, out.cols), {}, sinks},
        ops::AttentionBackward{heads, sequences, in.q, in.k, in.v, out, lse, grad_out, grad.q,
                               grad.k, grad.v, sinks, grad_sinks}};
    if (tokens > 50) continue;
    c.results = {{out, grad_out}};
    c.gradients = {{in.q, grad.q}, {in.k, grad.k}, {in.v, grad.v}};
    if (has_sinks) c.gradients.push_back({sinks, grad_sinks});
  }
}

void add_cached_attention(DType dtype, Cases& cases) {
  for (const ops::Heads& heads : {ops::Heads{3, 1, 6, 0, 0.4F},
                                  {4, 4, 64, 20, 0.125F},
                                  {12, 2, 128, 0, 0.09F},
                                  {2, 1, 260, 0, 0.06F},
                                  {4, 2, 5, 9, 0.5F, 1.5F, 7},
                                  {2, 2, 192, 0, 0.07F, 0, 128},
                                  {4, 1, 512, 40, 0.04F, 3}}) {
    Case& c = add_case_for(heads, dtype, cases);
    constexpr int32_t kCapacity = 300;
    c.terms = kCapacity;
    c.roundings = 1;
    const Tensor cache = c.output(3 * kCapacity, heads.cache_width());
    const Tensor sinks = heads.window > 0 ? c.random(1, heads.query_heads, 2) : Tensor();
    const auto feed = [&](const std::vector<int32_t>& slots,
                          const std::vector<int32_t>& positions) {
      const int64_t tokens = std::ssize(slots);
      const Qkv in(c.random(tokens, heads.query_width() + heads.cache_width()), heads);
      c.ops.emplace_back(ops::CachedAttention{heads, kCapacity, in.q, in.k, in.v, c.integers(slots),
                                              c.integers(positions), cache,
                                              c.output(tokens, heads.out_width()), sinks});
    };
    std::vector<int32_t> prompt(kCapacity - 2);
    std::iota(prompt.begin(), prompt.end(), 0);
    feed(std::vector<int32_t>(prompt.size(), 2), prompt);
    feed({0, 0, 2}, {0, 1, kCapacity - 2});
    feed({2}, {kCapacity - 1});
  }
}

void add_experts(DType dtype, Cases& cases) {
  struct Size {
    int64_t tokens, experts, k, width;
    bool normalize;
    ops::Scoring scoring = ops::Scoring::kSoftmax;
    bool biased = false;
    int64_t groups = 1, chosen_groups = 1;
  };
  constexpr auto kSigmoid = ops::Scoring::kSigmoid;
  for (const auto& [tokens, experts, k, width, normalize, scoring, biased, groups, chosen_groups] :
       {Size{1, 2, 2, 3, false},
        {9, 5, 2, 7, true},
        {700, 60, 4, 64, false},
        {90, 160, 8, 520, true},
        {2100, 8, 4, 8, true},
        {7, 6, 2, 5, false, kSigmoid},
        {8, 12, 3, 5, true, kSigmoid, true, 4, 2},
        {50, 300, 4, 8, true, kSigmoid, true},
        {200, 256, 8, 16, true, kSigmoid, true, 8, 4}}) {
    Case& c = cases.emplace_back(fmt::format("{} tokens, {} of {}", tokens, k, experts), dtype);
    c.terms = std::max(tokens, width);
    const bool sigmoid = scoring == kSigmoid;
    const float scale = sigmoid ? 2.5F : 1;
    const ops::Route route{normalize,
                           c.random(tokens, experts, 2),
                           c.output(kF32, tokens, experts),
                           c.output(kI32, tokens, k),
                           c.output(kF32, tokens, k),
                           c.output(kI32, tokens, k),
                           c.output(kI32, 1, tokens * k),
                           c.output(kI32, 1, experts + 1),
                           c.random(kF32, 2, experts),
                           scoring,
                           scale,
                           biased ? c.random(kF32, 1, experts, 0.2F) : Tensor(),
                           groups,
                           chosen_groups};
    const Tensor in = c.random(tokens * k, width);
    const Tensor out = c.output(tokens, width);
    const ops::CombineBackward backward{in,
                                        route.places,
                                        route.weights,
                                        c.random(tokens, width),
                                        c.output(tokens * k, width),
                                        c.output(kF32, tokens, k)};
    const Tensor grad_logits = c.output(tokens, experts);
    const Tensor in_place = c.random(tokens, width);
    const Tensor gates = c.random(kF32, tokens, 1);
    c.ops = {route,
             ops::Combine{in, route.places, route.weights, out},
             ops::Combine{in, route.places, {}, c.random(tokens, width), true},
             ops::Combine{in_place, {}, gates, c.random(tokens, width), true},
             backward,
             ops::CombineBackward{
                 in_place, {}, gates, backward.grad_out, in_place, c.output(kF32, tokens, 1)},
             ops::RouteBackward{normalize,
                                0,
                                route.probabilities,
                                route.choices,
                                backward.grad_weights,
                                {},
                                grad_logits,
                                scoring,
                                scale},
             ops::RouteBackward{normalize, sigmoid ? 0 : 0.3F, route.probabilities, route.choices,
                                backward.grad_weights, route.load, c.output(kF32, tokens, experts),
                                scoring, scale}};
    if (tokens > 9) continue;  // With many tokens, some difference would change a choice.
    c.results = {{out, backward.grad_out}};
    c.gradients = {{in, backward.grad_in}, {route.logits, grad_logits}};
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
    c.ops = {ops::Matmul{kABt, x, a, c.output(kRows, rank), {}, groups, 1.5F},
             ops::Matmul{kAB, grad, b, c.output(kRows, rank), {}, groups, 1.5F},
             ops::Matmul{kAtB, grad, low, c.random(kF32, b.rows, rank), {}, groups, 1, true},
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

void add_losses(DType dtype, Cases& cases) {
  struct Head {
    int64_t vocab, padded;
    float cap = 0;
  };
  for (const auto& [vocab, padded, cap] : {Head{2, 2},
                                           {37, 37},
                                           {1001, 1024},
                                           {50257, 50304},
                                           {151936, 151936},
                                           {37, 37, 4},
                                           {1001, 1024, 4},
                                           {262144, 262144, 30}}) {
    Case& c = cases.emplace_back(fmt::format("vocabulary {}, cap {}", vocab, cap), dtype);
    c.terms = vocab;
    const Tensor logits = c.random(5, padded, 3);
    const Tensor grad = c.output(5, padded);
    const Tensor targets = c.random_integers(5, 0, static_cast<int32_t>(vocab - 1));
    const Tensor weights = c.random(kF32, 1, 5);
    const Tensor losses = c.output(kF32, 1, 5);
    c.ops = {ops::CrossEntropy{
                 vocab, c.random(5, padded, 100), targets, {}, c.output(kF32, 1, 5), {}, cap},
             ops::CapLogits{cap, c.random(2, padded, 30)}, ops::Copy{logits, grad},
             ops::CrossEntropy{vocab, grad, targets, weights, losses, {}, cap}};
    const Tensor shards = c.output(kF32, 10, 2);
    const Tensor shard = c.random(5, padded, 3);
    const Tensor own_targets = c.integers({0, -1, 1, -1, 1});
    c.ops.insert(
        c.ops.end(),
        {ops::ShardLoss{vocab, logits, c.integers({-1, 1, -1, 0, -1}), shards.slice_rows(0, 5),
                        cap},
         ops::ShardLoss{vocab, shard, own_targets, shards.slice_rows(5, 5), cap},
         ops::CrossEntropy{vocab, shard, own_targets, weights, c.output(kF32, 1, 5), shards, cap}});
    c.results = {{losses, weights}};
    c.gradients = {{logits, grad}};
  }
  Case& c = cases.emplace_back("preference", dtype);
  c.terms = 400;
  const Tensor losses = c.random(kF32, 1, 500);
  const Tensor starts = c.integers({0, 3, 40, 40, 41, 441, 500});
  c.ops = {ops::Preference{0, 1, losses, starts, c.output(kF32, 1, 6)},
           ops::Preference{0.1F, 0.25F, losses, starts, c.output(kF32, 1, 6),
                           c.random(kF32, 1, 6, 10), c.output(kF32, 1, 500)}};
}

void add_sample(DType dtype, Cases& cases) {
  for (const auto& [vocab, padded] : {Shape{3, 3}, {1001, 1024}, {50257, 50304}}) {
    Case& c = cases.emplace_back(fmt::format("vocabulary {}", vocab), dtype);
    const Tensor logits = c.output(kF32, 6, padded);
    c.ops = {ops::Copy{c.random(6, padded, 3), logits}};  // From bf16, there are ties.
    for (const ops::Sampling& sampling : {ops::Sampling{},
                                          {1, 0, 1, {1}},
                                          {2, 5, 1, {2}},
                                          {0.7F, 0, 0.6F, {3}},
                                          {1.5F, 40, 0.9F, {4}}}) {
      c.ops.emplace_back(ops::Sample{sampling, vocab, logits, c.random_integers(6, 0, 9),
                                     c.random_integers(6, 0, 99), c.output(kI32, 1, 6)});
    }
    // The second draw is penalized for the first one's token too.
    for (const ops::Sampling& sampling :
         {ops::Sampling{0, 0, 1, {}, 4}, {1.5F, 40, 0.9F, {5}, 1.3F}}) {
      const Tensor seen = c.random_integers(6 * vocab, 0, 1).reshape(6, vocab);
      for (int draw = 0; draw < 2; ++draw) {
        c.ops.emplace_back(ops::Sample{sampling, vocab, c.random(kF32, 6, padded, 3),
                                       c.random_integers(6, 0, 9), c.random_integers(6, 0, 99),
                                       c.output(kI32, 1, 6), seen});
      }
    }
  }
}

// Inputs whose q, k and v are slices of one matrix, in sequences that begin at `first_positions`,
// or at 0. From head to head, decays go from nearly none to below -50 in a token.
ops::Recurrence recurrence(Case& c, const ops::RecurrentHeads& heads,
                           const std::vector<int32_t>& lengths,
                           const std::vector<int32_t>& first_positions = {}) {
  std::vector<int32_t> positions;
  for (size_t s = 0; s < lengths.size(); ++s) {
    for (int32_t t = 0; t < lengths[s]; ++t)
      positions.push_back(t + (first_positions.empty() ? 0 : first_positions[s]));
  }
  const int64_t tokens = std::ssize(positions), keys = heads.key_width();
  constexpr std::array kRates = {0.004F, 0.2F, 60.0F, 2.0F};
  std::vector<float> log_decay, beta;
  for (int64_t i = 0; i < tokens * heads.value_heads; ++i) {
    const float draw = RandomKey{c.tensors.size()}.uniform(i);
    log_decay.push_back(-kRates[i % heads.value_heads % kRates.size()] * draw * draw);
    beta.push_back(RandomKey{c.tensors.size() + 1}.uniform(i));
  }
  const Tensor qkv = c.random(tokens, 2 * keys + heads.value_width());
  return {heads,
          c.sequences(lengths),
          c.integers(positions),
          qkv.slice_cols(0, keys),
          qkv.slice_cols(keys, keys),
          qkv.slice_cols(2 * keys, heads.value_width()),
          c.floats(log_decay).reshape(tokens, heads.value_heads),
          c.floats(beta).reshape(tokens, heads.value_heads)};
}

void add_linear_attention(DType dtype, Cases& cases) {
  struct Size {
    ops::RecurrentHeads heads;
    std::vector<int32_t> lengths;
  };
  const std::vector<Size> sizes = {{{1, 1, 1, 1, false}, {1}},
                                   {{2, 4, 5, 3, true}, {7, 1, 12}},
                                   {{1, 3, 18, 20, false}, {9, 2}},
                                   {{1, 2, 4, 17, true}, {256, 30}},
                                   {{1, 2, 6, 4, false}, {3, 520}},
                                   // Real heads. Chunks of 64 begin with a sequence, end with one,
                                   // hold several, or lie within one.
                                   {{2, 4, 128, 128, true}, {64, 1, 63, 65, 2, 1, 5, 200, 47, 1}},
                                   {{1, 1, 128, 128, true}, {1}},
                                   {{1, 3, 128, 128, true}, {127, 1}},
                                   {{1, 9, 128, 64, false}, {63, 3, 2, 131}},
                                   {{2, 2, 128, 80, false}, {65, 130}},
                                   {{1, 2, 128, 128, false}, {1, 140}}};
  for (const auto& [heads, lengths] : sizes) {
    if (dtype == kF32 && heads.state_size() > 40000) continue;  // `reference` is slow on these.
    Case& c = cases.emplace_back(
        fmt::format("{} and {} heads of {}x{}{}", heads.key_heads, heads.value_heads, heads.key_dim,
                    heads.value_dim, heads.delta_rule ? " with the delta rule" : ""),
        dtype);
    c.terms = (heads.key_dim + heads.value_dim) * std::ranges::max(lengths);
    // Tensor cores round up to nine operands on the way to a result, which add like a random walk.
    if (dtype == kBF16 && heads.key_dim == 128) c.roundings = 3;
    const auto forward = [&c](const ops::Recurrence& in) {
      const int64_t size = ops::LinearAttention::workspace_size(in.heads, in.v.rows);
      return ops::LinearAttention{in, c.output(in.v.rows, in.v.cols), c.output(kF32, 1, size)};
    };
    const ops::Recurrence in = recurrence(c, heads, lengths);
    const int64_t tokens = in.q.rows, keys = in.q.cols;
    const Tensor grads = c.output(tokens, 2 * keys + in.v.cols);
    const ops::LinearAttention training = forward(in);
    const ops::LinearAttentionBackward backward{
        in,
        c.random(tokens, in.v.cols),
        grads.slice_cols(0, keys),
        grads.slice_cols(keys, keys),
        grads.slice_cols(2 * keys, in.v.cols),
        c.output(kF32, tokens, heads.value_heads),
        c.output(kF32, tokens, heads.value_heads),
        c.output(kF32, 1, ops::LinearAttentionBackward::workspace_size(heads, tokens))};
    c.ops = {training, backward};
    c.results = {{training.out, backward.grad_out}};
    c.gradients = {{in.q, backward.grad_q},
                   {in.k, backward.grad_k},
                   {in.v, backward.grad_v},
                   {in.log_decay, backward.grad_log_decay},
                   {in.beta, backward.grad_beta}};

    // A prompt in two pieces, and then a token for its slot, for an empty one and for a third.
    const Tensor states = c.random(kF32, 4, heads.state_size(), 0.1F);
    const auto generate = [&](const ops::Recurrence& piece, const std::vector<int32_t>& slots) {
      ops::LinearAttention op = forward(piece);
      op.slots = c.integers(slots);
      op.states = states;
      c.ops.emplace_back(op);
    };
    generate(recurrence(c, heads, {9}), std::vector(9, 2));
    generate(recurrence(c, heads, {67}, {9}), std::vector(67, 2));
    generate(recurrence(c, heads, {1, 1, 1}, {76, 0, 5}), {2, 0, 3});
  }
}

void add_convolve(DType dtype, Cases& cases) {
  std::vector<int32_t> places;  // Sequences end on both sides of where the kernel's runs do.
  for (const int32_t length : {6, 1, 10, 14, 2, 20, 80}) {
    for (int32_t i = 0; i < length; ++i) places.push_back(i);
  }
  for (const auto& [channels, taps] : {Shape{1, 1}, {13, 3}, {16, 2}, {24, 3}, {520, 4}}) {
    for (const bool silu : {false, true}) {
      Case& c = cases.emplace_back(
          fmt::format("{} channels, {} taps, silu {}", channels, taps, silu), dtype);
      const Tensor positions = c.integers(places);
      const int64_t tokens = c.terms = positions.cols;
      c.roundings = silu ? 1 : 0;
      const ops::Convolve forward{silu,
                                  c.random(tokens, 2 * channels).slice_cols(channels, channels),
                                  positions,
                                  c.random(channels, taps),
                                  c.random(1, channels),
                                  c.output(tokens, channels)};
      const Tensor grad_out = c.random(tokens, channels);
      const ops::ConvolveBackward backward{silu,
                                           forward.in,
                                           positions,
                                           forward.filters,
                                           forward.bias,
                                           grad_out,
                                           c.output(tokens, 2 * channels).slice_cols(0, channels),
                                           c.output(kF32, channels, taps),
                                           c.output(kF32, 1, channels)};
      ops::ConvolveBackward frozen = backward;
      frozen.grad = c.random(tokens, channels);
      frozen.grad_in = c.output(tokens, channels);
      frozen.bias = frozen.grad_filters = frozen.grad_bias = {};
      // Three sequences in slots of their own, and then one more token for two of them.
      const Tensor recent = c.random(kF32, 3, taps * channels);
      const auto generating = [&](const std::vector<int32_t>& at,
                                  const std::vector<int32_t>& slots) {
        const int64_t count = std::ssize(at);
        return ops::Convolve{silu, c.random(count, channels), c.integers(at),    forward.filters,
                             {},   c.output(count, channels), c.integers(slots), recent};
      };
      c.ops = {forward,
               ops::Fill{backward.grad_filters},
               ops::Fill{backward.grad_bias},
               backward,
               frozen,
               generating({0, 1, 2, 3, 4, 5, 0, 0, 1, 2}, {2, 2, 2, 2, 2, 2, 0, 1, 1, 1}),
               generating({1, 6}, {0, 2})};
      c.results = {{forward.out, grad_out}};
      c.gradients = {{forward.in, backward.grad_in},
                     {forward.filters, backward.grad_filters},
                     {forward.bias, backward.grad_bias}};
    }
  }
}

void add_gates(DType dtype, Cases& cases) {
  for (const auto& [heads, dim] : {Shape{1, 1}, {3, 5}, {4, 6}, {32, 64}}) {
    const int64_t tokens = 9, cols = heads * dim;
    Case& c = cases.emplace_back(fmt::format("{} heads of {}", heads, dim), dtype);
    c.terms = tokens * dim;
    const auto slice = [&] { return c.random(tokens, 2 * cols).slice_cols(cols, cols); };
    const auto room = [&] { return c.output(tokens, 2 * cols).slice_cols(0, cols); };
    const ops::Gate gate{dim == 5 ? ops::Nonlinearity::kGeluTanh : ops::Nonlinearity::kSigmoid,
                         slice(), slice(), room()};
    const ops::GateBackward back{gate.kind, gate.gate, gate.in, slice(), room(), room()};
    const ops::Scale scale{slice(), c.random(kF32, 1, heads), room()};
    const ops::ScaleGradient of_factors{scale.in, slice(), c.output(kF32, 1, heads)};
    c.ops = {gate, back, scale, ops::Fill{of_factors.grad_factors}, of_factors};
    c.results = {{gate.out, back.grad_out}, {scale.out, of_factors.grad_out}};
    c.gradients = {{gate.gate, back.grad_gate},
                   {gate.in, back.grad_in},
                   {scale.factors, of_factors.grad_factors}};
  }
}

void add_group_norm(DType dtype, Cases& cases) {
  enum Form : uint8_t { kPlain, kDeltaNet, kMamba };
  for (const auto& [groups, dim] : {Shape{1, 7}, {4, 6}, {3, 24}, {32, 128}, {2, 960}, {2, 4104}}) {
    for (const Form form : {kPlain, kDeltaNet, kMamba}) {
      const int64_t tokens = 5, cols = groups * dim, gains = form == kMamba ? cols : dim;
      Case& c = cases.emplace_back(fmt::format("{} groups of {}, form {}", groups, dim, int{form}),
                                   dtype);
      c.terms = tokens * cols;
      const auto slice = [&] { return c.random(tokens, 2 * cols).slice_cols(cols, cols); };
      const auto room = [&] { return c.output(tokens, 2 * cols).slice_cols(0, cols); };
      ops::GroupNormBackward backward{{.eps = 1e-3F,
                                       .gates_first = form == kMamba,
                                       .in = slice(),
                                       .scales = c.output(kF32, tokens, groups),
                                       .out = c.output(tokens, cols)},
                                      slice(),
                                      room()};
      ops::GroupNorm& forward = backward.forward;
      c.results = {{forward.out, backward.grad_out}};
      c.gradients = {{forward.in, backward.grad_in}};
      if (form != kPlain) {
        c.gradients.push_back({forward.gate = slice(), backward.grad_gate = room()});
        c.gradients.push_back(
            {forward.weight = c.random(1, gains), backward.grad_weight = c.output(kF32, 1, gains)});
        c.ops = {ops::Fill{backward.grad_weight}};
      }
      ops::GroupNormBackward frozen{forward, backward.grad_out, room(),
                                    forward.gate ? room() : Tensor()};
      c.ops.insert(c.ops.end(), {forward, backward, frozen});
    }
  }
}

void add_time_step(DType dtype, Cases& cases) {
  for (const auto& [tokens, heads] : {Shape{1, 1}, {7, 5}, {300, 32}}) {
    for (const bool is_mamba : {false, true}) {
      Case& c = cases.emplace_back(fmt::format("{}x{}, Mamba {}", tokens, heads, is_mamba), dtype);
      c.terms = tokens;
      const Tensor logits = c.random(tokens, 2 * heads, 3), grads = c.output(tokens, 2 * heads);
      const auto second = [&](const Tensor& both) {
        return is_mamba ? Tensor() : both.slice_cols(heads, heads);
      };
      const ops::TimeStep forward{is_mamba ? 0.05F : 0,          is_mamba ? 3 : INFINITY,
                                  logits.slice_cols(0, heads),   second(logits),
                                  c.random(kF32, 1, heads),      c.random(kF32, 1, heads),
                                  c.output(kF32, tokens, heads), c.output(kF32, tokens, heads)};
      const ops::TimeStepBackward backward{forward,
                                           c.random(kF32, tokens, heads),
                                           c.random(kF32, tokens, heads),
                                           grads.slice_cols(0, heads),
                                           second(grads),
                                           c.output(kF32, 1, heads),
                                           c.output(kF32, 1, heads)};
      c.ops = {forward, ops::Fill{backward.grad_step_bias}, ops::Fill{backward.grad_log_rates},
               backward};
      if (is_mamba) continue;  // Its limits are kinks, which a finite difference would step across.
      c.results = {{forward.log_decay, backward.grad_log_decay},
                   {forward.beta, backward.grad_beta}};
      c.gradients = {{logits, grads},
                     {forward.step_bias, backward.grad_step_bias},
                     {forward.log_rates, backward.grad_log_rates}};
    }
  }
}

void add_adamw(DType dtype, Cases& cases) {
  for (const int64_t count : {1, 37, 100000}) {
    Case& c = cases.emplace_back(fmt::format("{} weights", count), dtype);
    const Tensor variance = c.output(kF32, 1, count);
    c.ops = {ops::Fill{variance, 0.01F},
             ops::AdamW{{0.9F, 0.95F, 0.1F, 0.05F, 1e-8F, 0.99F, 0.3F, 2.5F, 0.5F},
                        c.random(kF32, 1, count),
                        c.random(kF32, 1, count),
                        c.random(kF32, 1, count),
                        variance,
                        dtype == kBF16 ? c.output(1, count) : Tensor()}};
  }
}

}  // namespace

const std::vector<CaseFamily>& case_families() {
  static const std::vector<CaseFamily> kFamilies = {{"rows", add_rows},
                                                    {"matmul", add_matmul},
                                                    {"norm", add_norm},
                                                    {"activation", add_activation},
                                                    {"fused_matmul", add_fused_matmul},
                                                    {"fused_groups", add_fused_groups},
                                                    {"fp8", add_fp8},
                                                    {"rope", add_rope},
                                                    {"attention", add_attention},
                                                    {"cached_attention", add_cached_attention},
                                                    {"linear_attention", add_linear_attention},
                                                    {"convolve", add_convolve},
                                                    {"gates", add_gates},
                                                    {"group_norm", add_group_norm},
                                                    {"time_step", add_time_step},
                                                    {"experts", add_experts},
                                                    {"experts_adapters", add_experts_adapters},
                                                    {"dropout_and_dora", add_dropout_and_dora},
                                                    {"losses", add_losses},
                                                    {"sample", add_sample},
                                                    {"adamw", add_adamw}};
  return kFamilies;
}

CaseFamily real_mlps() { return {"real_mlps", add_real_mlps}; }

}  // namespace weft::test
