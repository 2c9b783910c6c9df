#include "pretrained/gguf/rope.h"

#include <cmath>

#include "core/log.h"

namespace weft {
namespace {

// What llama.cpp divides each unscaled frequency by.
GgufValues rope_divisors(double theta, const std::vector<float>& frequencies) {
  constexpr float kStandsStill = 1e30F;
  std::vector<float> divisors(frequencies.size());
  for (size_t i = 0; i < divisors.size(); ++i) {
    const double plain = std::pow(theta, -static_cast<double>(i) / divisors.size());
    divisors[i] = frequencies[i] == 0 ? kStandsStill : static_cast<float>(plain / frequencies[i]);
  }
  return GgufValues::of(std::move(divisors));
}

void add_yarn(GgufModel& model, const RopeConfig& rope) {
  model.require(rope.ramp == RopeConfig::Ramp::kUsual,
                "YaRN with such beta_fast, beta_slow or truncate");
  model.set_count("rope.scaling.original_context_length", rope.trained_positions);
  const double usual = yarn_magnitude(rope.factor, 1);
  if (is_same_factor(rope.magnitude, usual)) return;
  // The factor would reach the layers with a window too.
  model.require(!model.architecture.windows_have_own_rope, "YaRN with such attention_factor");
  model.set("rope.scaling.attn_factor", static_cast<float>(rope.magnitude / usual));
}

void add_long_rope(GgufModel& model, const RopeConfig& rope) {
  model.set_count("rope.scaling.original_context_length", rope.trained_positions);
  model.set("rope.scaling.attn_factor", rope.magnitude);
  model.add("rope_factors_long.weight", rope_divisors(rope.theta, rope.long_frequencies));
  model.add("rope_factors_short.weight", rope_divisors(rope.theta, rope.frequencies));
  note_once(
      fmt::format("llama.cpp chooses LongRoPE's factors by its context size. For short texts, run "
                  "it with -c {}.",
                  rope.trained_positions));
}

}  // namespace

void add_rope(GgufModel& model, const RopeConfig& rope) {
  using enum GgufArchitecture::RopeTables;
  model.set_count("rope.dimension_count", rope.rotated_features());
  model.set("rope.freq_base", rope.theta);
  if (rope.scaling == "default") return;
  if (rope.scaling == "linear" || rope.scaling == "yarn") {
    model.set("rope.scaling.type", rope.scaling);
    model.set("rope.scaling.factor", rope.factor);
    if (rope.scaling == "yarn") add_yarn(model, rope);
    return;
  }
  const bool is_long = rope.scaling == "longrope";
  model.require(model.architecture.rope_tables == (is_long ? kLongRope : kDivisors),
                "rope_type " + rope.scaling);
  is_long ? add_long_rope(model, rope)
          : model.add("rope_freqs.weight", rope_divisors(rope.theta, rope.frequencies));
}

void add_window_rope(GgufModel& model, const RopeConfig& rope) {
  model.require(rope.scaling == "default", "rope_type " + rope.scaling + " for sliding_attention");
  model.set_count("rope.dimension_count_swa", rope.rotated_features());
  model.set("rope.freq_base_swa", rope.theta);
}

Indices rotary_order(const GgufModel& model, const RopeConfig& rope, int64_t heads, int64_t dim,
                     int64_t first_rotated) {
  if (rope.adjacent_pairs == model.architecture.rotates_neighbours) return {};
  model.require(!rope.adjacent_pairs, "rope_interleave");
  const int64_t pairs = rope.rotated_features() / 2;
  Indices order = runs_of(heads * dim);
  for (int64_t start = first_rotated; start < heads * dim; start += dim) {
    for (int64_t i = 0; i < 2 * pairs; ++i) order[start + i] = start + i / 2 + i % 2 * pairs;
  }
  return order;
}

bool is_same_factor(double a, double b) { return std::abs(a - b) <= 1e-6 * b; }

}  // namespace weft
