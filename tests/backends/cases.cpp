// Every operation, at odd sizes and at the aligned ones that fast paths take. The matmuls and the
// mixers of tokens have files of their own.

#include <fmt/core.h>

#include "backends/case.h"

namespace weft::test {
namespace {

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
        const Tensor near_in = c.random(rows, parts * cols, 3);
        const ops::Activation forward{kind, near_in, c.output(rows, cols)};
        const ops::ActivationBackward near{kind, near_in, c.random(rows, cols),
                                           c.output(rows, parts * cols)};
        // Out to where exponentials overflow. 1 - sigmoid has an absolute error, so the bound needs
        // some values that aren't saturated, and the smallest shape would have none.
        ops::ActivationBackward far =
            activation_backward(c, kind, c.random(rows, cols), parts, cols > 1 ? 60 : 1);
        far.grad_in_sum = c.random(kF32, 1, parts * cols);
        c.ops = {forward, near, far};

        Case& both = cases.emplace_back(c.name + ", forward and back", dtype);
        both.terms = std::max(rows, cols);
        // The backward reads a result that each side has rounded for itself.
        if (far.has_result()) both.roundings = 2;
        const Tensor in = both.random(rows, parts * cols, 3),
                     saved = both.output(rows, parts * cols);
        const ops::ActivationBackward backward{.kind = kind,
                                               .in = saved,
                                               .grad_out = both.random(rows, cols),
                                               .grad_in = both.output(rows, parts * cols),
                                               .dots = both.random(kF32, rows, 1)};
        const Tensor out = both.output(rows, cols);
        both.ops = {ops::Activation{kind, in, out}, ops::Copy{in, saved},
                    activation_over(both, kind, saved, parts), backward};
        if (kind == kRelu || kind == kClampedSwiglu) continue;  // Differences fail at corners.
        both.results = {{out, backward.grad_out}};
        both.gradients = {{in, backward.grad_in}};
      }
    }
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
             ops::Distribute{c.random(tokens, width), route.places, c.output(tokens * k, width)},
             ops::Distribute{backward.grad_out, route.places, c.output(tokens * k, width),
                             route.weights},
             ops::RouterWeightsBackward{c.random(kF32, tokens * k, 1), route.places,
                                        c.random(kF32, tokens, k), c.output(kF32, tokens, k)},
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

// Enough rows for Hopper's kernel. The largest logits make some losses overflow its exponentials.
void add_logit_losses(DType dtype, Cases& cases) {
  struct Head {
    int64_t vocab, padded, width;
    float spread, cap = 0;
  };
  for (const auto& [vocab, padded, width, spread, cap] : {Head{37, 37, 5, 2},
                                                          {1001, 1024, 72, 3},
                                                          {9000, 9000, 8, 1},
                                                          {270, 272, 776, 3, 4},
                                                          {300, 304, 8, 20},
                                                          {300, 304, 8, 30, 60}}) {
    constexpr int64_t kRows = 290;
    Case& c = cases.emplace_back(
        fmt::format("head of {}x{}, logits of {}, cap {}", vocab, width, spread, cap), dtype);
    c.terms = std::max(vocab, width);
    // The target's logit may go unrounded, and that of 4 spreads moves its probability so much.
    c.roundings = 2 + static_cast<int64_t>(4 * spread);
    const auto loss_with = [&, last = vocab - 1](const Tensor& weights) {
      return ops::LogitLoss{c.random(kRows, width),
                            c.random(padded, width, spread / std::sqrt(static_cast<float>(width))),
                            {last + 1,
                             c.output(kRows, padded),
                             c.random_integers(kRows, 0, static_cast<int32_t>(last)),
                             weights,
                             c.output(kF32, 1, kRows),
                             {},
                             cap},
                            c.output(kF32, kRows, 1)};
    };
    const ops::LogitLoss learning = loss_with(c.floats(std::vector(kRows, 0.001F)));
    const Tensor &gradient = learning.loss.logits, multipliers = c.output(kF32, kRows, 1);
    c.ops = {
        loss_with({}), learning,
        ops::Combine{.in = gradient, .weights = learning.factors, .out = c.output(kRows, padded)}};
    c.unspecified = {gradient, learning.factors, multipliers};
    if (cap > 0) continue;

    Case& in_units = cases.emplace_back(c);
    in_units.name += ", in its targets' units";
    ++in_units.roundings;  // Of the gradient times its multipliers.
    in_units.ops.insert(
        in_units.ops.end(),
        {ops::TargetUnits{gradient, learning.loss.targets, learning.factors, multipliers},
         ops::Combine{.in = gradient, .weights = multipliers, .out = gradient},
         ops::Combine{
             .in = gradient, .weights = learning.factors, .out = in_units.output(kRows, padded)}});
  }
}

void add_losses(DType dtype, Cases& cases) {
  add_logit_losses(dtype, cases);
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
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    for (const auto& [vocab, padded, cap] : {Head{37, 37, 4}, {1001, 1024}}) {
      Case& c = cases.emplace_back(fmt::format("divergence {} over {}", beta, vocab), dtype);
      c.terms = vocab;
      const Tensor logits = c.random(5, padded, 2), grad = c.output(5, padded);
      const Tensor teacher = c.random(kF32, 5, vocab + 3, 2);
      const Tensor weights = c.random(kF32, 1, 5), losses = c.output(kF32, 1, 5);
      c.ops = {ops::Copy{logits, grad},
               ops::Divergence{vocab, beta, grad, teacher, weights, losses, cap}};
      c.results = {{losses, weights}};
      c.gradients = {{logits, grad}};
    }
  }
}

// Flat logits, where the cuts keep many tokens and reject many draws. Those from bf16 have ties.
void add_flat_sample(DType dtype, Cases& cases, int64_t vocab, int64_t rows) {
  Case& c = cases.emplace_back(fmt::format("{} flat rows of {}", rows, vocab), dtype);
  const ops::Draw settings[] = {{{}, 1, 0, 0.3F},     {{}, 1, 50, 0.5F}, {{}, 0.5F, 2000},
                                {{}, 1, 0, 1e-6F},    {{}, 1, 1},        {{}, 2, 0, 0.9F, 0.5F},
                                {{}, 1, 0, 1, 0.05F}, {{}, 0, 5, 0.5F}};
  std::vector<ops::Draw> draws;
  for (int64_t r = 0; r < rows; ++r)
    draws.emplace_back(settings[r % std::size(settings)]).key = RandomKey().with(r);
  const Tensor logits = c.output(kF32, rows, vocab), tokens = c.output(kI32, 1, rows);
  c.terms = vocab;
  c.ops = {
      ops::Copy{c.random(rows, vocab), logits},
      ops::Fill{logits.flat().slice_cols(vocab / 2, vocab), NAN},
      ops::Sample{vocab, logits, c.records(draws), tokens},
      ops::LogProbabilities{vocab, logits.slice_rows(2, 1), c.floats({0.8F}),
                            tokens.slice_cols(2, 1), c.output(kF32, 1, 21), c.output(kI32, 1, 20)}};
}

void add_sample(DType dtype, Cases& cases) {
  add_flat_sample(dtype, cases, 3001, 48);
  if (dtype == kBF16) add_flat_sample(dtype, cases, 262208, 3);
  for (const auto& [vocab, padded] : {Shape{3, 3}, {1001, 1024}, {50257, 50304}}) {
    Case& c = cases.emplace_back(fmt::format("vocabulary {}", vocab), dtype);
    const std::vector<ops::Draw> draws = {{},
                                          {{1}, 1},
                                          {{2}, 2, 5},
                                          {{3}, 0.7F, 0, 0.6F},
                                          {{4}, 1.5F, 40, 0.9F},
                                          {{5}, 3, 0, 1, 0.3F},
                                          {{6}, 2, 50, 0.95F, 0.05F},
                                          {.temperature = 1, .given = 2},
                                          {{7}, 1}};
    const int64_t rows = std::ssize(draws);
    const Tensor logits = c.output(kF32, rows, padded), tokens = c.output(kI32, 1, rows);
    c.terms = vocab;
    c.ops = {ops::Copy{c.random(rows, padded, 3), logits},  // From bf16, there are ties.
             ops::Sample{vocab, logits, c.records(draws), tokens}};
    const Tensor temperatures = c.floats({1, 1, 0, 0.7F, 2, 1, 0, 1, 1});
    for (const int64_t count : {0, 3}) {
      c.ops.emplace_back(ops::LogProbabilities{vocab, logits, temperatures, tokens,
                                               c.output(kF32, rows, 1 + count),
                                               count > 0 ? c.output(kI32, rows, count) : Tensor()});
    }

    // The last row's mask allows nothing. The logits are then replaced, since they hold infinities.
    const int64_t words = ops::mask_words(vocab);
    std::vector<int32_t> masks(2 * words);
    for (int64_t i = 0; i < words; ++i) masks[i] = static_cast<int32_t>(RandomKey().bits(i) | 2);
    const std::vector<ops::LogitEdit> edits = {{0, 2, 1, 50}, {1, 0, 1.5F, -1}, {3, 1, 0.25F, 9}};
    c.ops.emplace_back(ops::EditLogits{vocab, logits, c.records(edits), c.integers({4, 8}),
                                       c.integers(masks).reshape(2, words)});
    c.ops.emplace_back(ops::Sample{vocab, logits, c.records(draws), c.output(kI32, 1, rows)});
    c.ops.emplace_back(ops::Sample{vocab, logits.slice_rows(0, 2),
                                   c.records(std::vector(draws.begin(), draws.begin() + 2)),
                                   c.output(kI32, 1, 2)});
    c.ops.emplace_back(ops::Fill{logits.slice_rows(4, 5)});
  }
}

void add_own_ranks(DType dtype, Cases& cases) {
  Case& c = cases.emplace_back("three adapters", dtype);
  const Tensor adapters = c.integers({2, -1, 0, 1, 2});
  c.ops = {ops::KeepOwnRanks{3, 8, adapters, {}, c.random(5, 48)},
           ops::KeepOwnRanks{3, 5, adapters, c.random_integers(10, 0, 4), c.random(10, 15)}};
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

// Codes must be equal, so there are few, and none lies within fp32's rounding of a bound. The
// gradients span ten decades, so that some variances would round to zero.
void add_adamw8(DType dtype, Cases& cases) {
  for (const int64_t count : {4, 640}) {
    Case& c = cases.emplace_back(fmt::format("{} weights", count), dtype);
    const auto moment = [&](const ops::Codebook& book) {
      return ops::AdamW8::Moment{
          c.records(std::vector{book}), c.integers(std::vector<int32_t>(count / 4)),
          c.floats(std::vector<float>(ceil_div(count, ops::Codebook::kBlock)))};
    };
    ops::AdamW8 op{{0.9F, 0.95F, 0.1F, 0.05F, 1e-8F, 0.99F, 0.3F, 2.5F, 0.5F},
                   c.random(kF32, 1, count),
                   {},
                   moment(ops::Codebook::of_means()),
                   moment(ops::Codebook::of_variances()),
                   dtype == kBF16 ? c.output(1, count) : Tensor()};
    for (int step = 0; step < 2; ++step) {
      op.grad = c.random(kF32, 1, count);
      for (int64_t i = 0; i < count; ++i)
        op.grad.data<float>()[i] *= i % 11 == 10 ? 0 : std::pow(0.1F, static_cast<float>(i % 11));
      c.ops.emplace_back(op);
    }
  }
}

void add_muon(DType dtype, Cases& cases) {
  for (const auto& [rows, cols] : {Shape{1, 1}, {37, 5}, {24, 2048}}) {
    Case& c = cases.emplace_back(fmt::format("{} x {}", rows, cols), dtype);
    const int64_t count = rows * cols;
    c.terms = count;
    c.ops = {ops::Nesterov{0.95F, 0.5F, c.random(kF32, 1, count), c.random(kF32, 1, count),
                           c.output(1, count)},
             ops::Normalize{c.random(rows, cols), 1e-7F},
             ops::Normalize{c.random(rows, cols, 1e-12F), 1e-7F}};
  }
}

}  // namespace

const std::vector<CaseFamily>& case_families() {
  static const std::vector<CaseFamily> kFamilies = [] {
    std::vector<CaseFamily> all = {{"rows", add_rows},
                                   {"norm", add_norm},
                                   {"activation", add_activation},
                                   {"experts", add_experts},
                                   {"losses", add_losses},
                                   {"sample", add_sample},
                                   {"own_ranks", add_own_ranks},
                                   {"adamw", add_adamw},
                                   {"adamw8", add_adamw8},
                                   {"muon", add_muon}};
    for (const auto& more : {matmul_cases(), mixer_cases()})
      all.insert(all.end(), more.begin(), more.end());
    return all;
  }();
  return kFamilies;
}

}  // namespace weft::test
