// Cases of weights in four and eight bits.

#include <fmt/core.h>

#include "backends/case.h"

namespace weft::test {
namespace {

using ops::Packing;
using Codes = Packing::Codes;
using Scales = Packing::Scales;

constexpr Packing kNf4{64, Codes::kFourBits, Scales::kNested};
constexpr Packing kMxfp4{32, Codes::kFourBits, Scales::kCoded};
constexpr Packing kNvfp4{16, Codes::kFourBits, Scales::kCoded};
constexpr Packing kAwq{128, Codes::kFourBits, Scales::kF16, true};
constexpr Packing kBlockFp8{128, Codes::kE4M3};

// A stack of three weights.
ops::PackedWeight random_packed_weight(Case& c, const Packing& packing, int64_t rows,
                                       int64_t cols) {
  ops::PackedWeight weight{packing, rows, cols, ceil_div(cols, packing.block), 3, 5};
  for (const ops::Argument& part : weight.arguments()) {
    const int64_t count = part.rows * part.cols;
    const auto below = [&](int64_t end) {
      return c.random_integers(count, 0, static_cast<int32_t>(end - 1));
    };
    Tensor values = part.dtype == kF32             ? c.random(kF32, 1, count)
                    : part.name == "first_blocks"  ? below(1000)
                    : part.name == "column_blocks" ? below(weight.row_blocks)
                                                   : below(weight.weights);
    if (part.name == "codes" || part.name == "scales" || part.name == "zeros") {
      for (int64_t i = 0; i < values.bytes(); ++i) {
        const auto byte = static_cast<uint8_t>(RandomKey().with(part.name).bits(i));
        values.data<uint8_t>()[i] = (byte & 0x7f) == 0x7f ? 0 : byte;  // No e4m3 is NaN.
      }
    }
    if (part.name == "scales" && packing.scale_bytes() > 1) {
      const DType type = packing.scales == Scales::kF32   ? kF32
                         : packing.scales == Scales::kF16 ? kF16
                                                          : kBF16;
      const int64_t blocks = rows * weight.row_blocks;
      convert_on_host(c.random(kF32, 1, blocks), Tensor::over(values.memory, type, 1, blocks));
    }
    *part.tensor = values.reshape(part.rows, part.cols);
  }
  return weight;
}

// A gated MLP's first matmul under LoRA, and the same weight alone. Several `sizes` are experts'.
void add_packed_layer(const std::string& name, const Packing& packing, Shape inner_and_depth,
                      const std::vector<int32_t>& sizes, DType dtype, Cases& cases) {
  const auto [n, k] = inner_and_depth;
  std::vector<int32_t> starts = {0};
  for (const int32_t size : sizes) starts.push_back(starts.back() + size);
  const int64_t m = starts.back(), count = std::ssize(sizes);
  Case& c = cases.emplace_back(fmt::format("{}, {} rows by {}x{}", name, m, n, k), dtype);
  c.terms = k;
  c.roundings = 3;  // As in add_fused_matmul.
  c.is_replayed = true;
  const ops::PackedWeight weight = random_packed_weight(c, packing, count * 2 * n, k);
  const Tensor groups = count > 1 ? c.integers(starts) : Tensor();
  const Tensor x = c.random(m, 2 * k, 1 / std::sqrt(static_cast<float>(k))).slice_cols(k, k);
  const Tensor inner = c.output(m, 2 * n);
  c.ops = {
      ops::PackedMatmul{{{.a = x, .out = inner, .bias = c.random(count, 2 * n), .groups = groups},
                         c.random(m, 40, 0.2F),
                         c.random(count * 2 * n, 40),
                         activation_over(c, ops::Nonlinearity::kSilu, inner, 2)},
                        weight},
      ops::PackedMatmul{{{.a = x, .out = c.output(m, 2 * n), .groups = groups}}, weight}};
}

void add_packed(DType dtype, Cases& cases) {
  // A GPU's tiles take the formats whose outputs are 40, and leave the others to the portable
  // kernel.
  const std::tuple<const char*, Packing, Shape> formats[] = {
      {"nf4", kNf4, {40, 1088}},
      {"fp4", {64}, {37, 64}},
      {"mxfp4", kMxfp4, {40, 96}},
      {"nvfp4", kNvfp4, {40, 544}},
      {"awq", kAwq, {37, 336}},
      {"awq", kAwq, {40, 352}},
      {"act-order", {24, Codes::kFourBits, Scales::kF16, true, true}, {37, 96}},
      {"int8", {Packing::kWholeRow, Codes::kInt8, Scales::kBF16, true}, {40, 592}},
      {"block fp8", kBlockFp8, {40, 272}}};
  for (const auto& [name, packing, shape] : formats) {
    const auto [outputs, k] = shape;
    Case& c = cases.emplace_back(name, dtype);
    c.terms = k;
    // A GPU's fused multiply-add may move a nested scale or a zero point, and so a weight's
    // rounding.
    c.roundings = packing.scales == Scales::kNested || packing.has_zeros ? 1 : 0;
    const ops::PackedWeight weight = random_packed_weight(c, packing, 4 * outputs, k);
    const auto multiply = [&](const ops::Matmul& matmul) {
      return ops::PackedMatmul{{matmul}, weight};
    };
    const int64_t n = weight.rows;
    c.ops = {ops::Unpack{weight, c.output(n, k)},
             multiply({.a = c.random(1, k), .out = c.output(kF32, 1, n)}),
             multiply({.a = c.random(35, k + 8).slice_cols(8, k),
                       .out = c.random(35, n),
                       .bias = c.random(1, n, 100),
                       .scale = 0.25F,
                       .accumulate = true}),
             multiply({.a = c.random(5, k),
                       .out = c.output(5, outputs),
                       .bias = c.random(4, outputs, 100),
                       .groups = c.integers({0, 3, 3, 5, 5})})};
  }
  add_packed_layer("nf4", kNf4, {36, 576}, {3}, dtype, cases);
  add_packed_layer("mxfp4", kMxfp4, {36, 96}, {37, 0, 9}, dtype, cases);
}

// With the depth whole and split, in each size of tile.
void add_real_packed(DType dtype, Cases& cases) {
  for (const int32_t rows : {1, 8, 41}) {
    add_packed_layer("nf4", kNf4, {12288, 576}, {rows}, dtype, cases);  // Qwen3-8B's sizes
    add_packed_layer("nf4", kNf4, {72, 12288}, {rows}, dtype, cases);
    add_packed_layer("nvfp4", kNvfp4, {72, 4096}, {rows}, dtype, cases);
    add_packed_layer("mxfp4", kMxfp4, {72, 3904}, {rows}, dtype, cases);
    add_packed_layer("awq", kAwq, {264, 4096}, {rows}, dtype, cases);
    add_packed_layer("block fp8", kBlockFp8, {264, 4096}, {rows}, dtype, cases);
  }
  add_packed_layer("mxfp4", kMxfp4, {136, 2880}, {1, 0, 0, 9, 1}, dtype, cases);  // gpt-oss's
}

}  // namespace

CaseFamily packed_matmuls() { return {"packed", add_packed}; }
CaseFamily real_packed_matmuls() { return {"real_packed_matmuls", add_real_packed}; }

}  // namespace weft::test
