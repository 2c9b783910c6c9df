#include "model/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/log.h"

namespace weft {
namespace {

// Each kind of scaling divides a frequency by `factor`, keeps it, or blends the two.
float blend(float frequency, double factor, double kept) {
  kept = std::clamp(kept, 0.0, 1.0);
  return static_cast<float>(frequency * kept + frequency / factor * (1 - kept));
}

void scale_as_llama3(const Settings& scaling, double trained_positions, RopeConfig& rope) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "and should exceed low_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = trained_positions * frequency / (2 * std::numbers::pi);
    frequency = blend(frequency, scaling.positive("factor"), (turns - low) / (high - low));
  }
}

void scale_as_yarn(const Settings& scaling, double theta, double trained_positions, double factor,
                   RopeConfig& rope) {
  const auto magnitude = [&](double weight) { return yarn_magnitude(factor, weight); };
  const bool weighted = scaling.is_set("mscale") && scaling.is_set("mscale_all_dim");
  rope.magnitude = static_cast<float>(scaling.positive(
      "attention_factor",
      weighted ? magnitude(scaling.number("mscale")) / magnitude(scaling.number("mscale_all_dim"))
               : magnitude(1)));

  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_positions / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  const auto ends = [&](double fast, double slow, bool truncate) {
    const double low = pair_that_turns(fast), high = pair_that_turns(slow);
    return std::pair(std::max(truncate ? std::floor(low) : low, 0.0),
                     std::min(truncate ? std::ceil(high) : high, 2 * pairs - 1));
  };
  const auto own = ends(scaling.positive("beta_fast", 32), scaling.positive("beta_slow", 1),
                        scaling.flag("truncate", true));
  using enum RopeConfig::Ramp;
  rope.ramp = own == ends(32, 1, true) ? kUsual : own == ends(32, 1, false) ? kUnrounded : kOther;
  const auto [low, high] = own;
  const double ramp = high == low ? 0.001 : high - low;
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    rope.frequencies[i] = blend(rope.frequencies[i], factor, 1 - (i - low) / ramp);
  }
}

void scale_as_longrope(const Settings& scaling, double trained_positions, double factor,
                       RopeConfig& rope) {
  const auto divided_by = [&](const char* key) {
    const std::vector<double> factors = scaling.numbers(key);
    std::vector<float> result = rope.frequencies;
    const auto is_usable = [](double each) { return each > 1e-6 && std::isfinite(each); };
    if (factors.size() != result.size() || !std::ranges::all_of(factors, is_usable))
      scaling.reject(key, fmt::format("and should be {} numbers above 0", result.size()));
    for (size_t i = 0; i < result.size(); ++i) result[i] = blend(result[i], factors[i], 0);
    return result;
  };
  rope.scaling = "longrope";
  rope.long_frequencies = divided_by("long_factor");
  rope.frequencies = divided_by("short_factor");
  rope.magnitude = static_cast<float>(scaling.positive(
      "attention_factor",
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained_positions))));
}

double rotated_share(const Settings& config, const Settings& scaling, double fallback) {
  constexpr char kKey[] = "partial_rotary_factor";
  const Settings& place = scaling.has(kKey) ? scaling : config;
  const double share = place.positive(kKey, fallback);
  if (share > 1) place.reject(kKey, "and should be at most 1");
  return share;
}

void require_whole_heads(const Settings& config, const Settings& scaling) {
  for (const Settings* place : {&config, &scaling}) {
    if (place->number("partial_rotary_factor", 1) != 1)
      place->reject("partial_rotary_factor", "which weft lacks for this family");
  }
}

RopeConfig scaled_rope(const Settings& config, const Settings& scaling, int64_t features,
                       int64_t max_positions, double theta) {
  if (config.is_set("rope_interleaved")) config.reject("rope_interleaved", "which weft lacks");
  RopeConfig rope;
  for (int64_t i = 0; i < features; i += 2) {  // In fp32, as the models were trained.
    const float exponent = static_cast<float>(i) / static_cast<float>(features);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const std::string kind_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string kind = scaling.text(kind_key, "default");
  const char* trained_key = "original_max_position_embeddings";
  const double trained = config.positive(trained_key, scaling.positive(trained_key, max_positions));
  const double factor = scaling.positive("factor", max_positions / trained);
  rope.scaling = kind;
  rope.theta = static_cast<float>(theta);
  rope.factor = static_cast<float>(factor);
  rope.trained_positions = std::llround(std::clamp<double>(trained, 1, INT32_MAX));
  if (kind == "linear") {
    for (float& f : rope.frequencies) f = blend(f, scaling.positive("factor"), 0);
  } else if (kind == "llama3") {
    scale_as_llama3(scaling, trained, rope);
  } else if (kind == "longrope" || kind == "su" || (kind == "yarn" && scaling.has("long_factor"))) {
    scale_as_longrope(scaling, trained, factor, rope);
  } else if (kind == "proportional") {  // The slower pairs stand still.
    const auto turning = static_cast<size_t>(rotated_share(config, scaling, 1) * features / 2);
    for (size_t i = 0; i < rope.frequencies.size(); ++i)
      rope.frequencies[i] =
          i < turning ? blend(rope.frequencies[i], scaling.positive("factor", 1), 0) : 0;
  } else if (kind == "yarn") {
    scale_as_yarn(scaling, theta, trained, factor, rope);
  } else if (kind != "default") {
    scaling.reject(kind_key,
                   "and weft implements default, linear, llama3, yarn, longrope and proportional");
  }
  return rope;
}

}  // namespace

double yarn_magnitude(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

int64_t RopeConfig::positions(int64_t max_positions) const {
  if (scaling != "linear" && scaling != "yarn") return max_positions;
  const auto unscaled =
      static_cast<double>(scaling == "linear" ? max_positions : trained_positions);
  return std::max(max_positions,
                  static_cast<int64_t>(std::min<double>(INT32_MAX, unscaled * factor)));
}

Settings rope_parameters(const Settings& config) {
  return config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

RopeConfig read_rope(const Settings& config, int64_t features, int64_t max_positions,
                     double default_theta, std::optional<double> default_share) {
  const Settings scaling = rope_parameters(config);
  for (const char* kind : {"full_attention", "sliding_attention"}) {
    if (scaling.has(kind)) scaling.reject(kind, "and this family has one rotation for all layers");
  }
  const double theta = scaling.positive(
      "rope_theta",
      config.positive("rope_theta",
                      config.section("rope_parameters").positive("rope_theta", default_theta)));
  if (theta != default_theta && !scaling.has("rope_theta") && !config.has("rope_theta")) {
    note_once(
        "warning: config.json's rope_scaling has no rope_theta. Weft takes that of "
        "rope_parameters, and Transformers its default. Copy it into rope_scaling.");
  }
  if (!default_share) {
    require_whole_heads(config, scaling);
  } else if (scaling.text("rope_type", "") != "proportional") {
    features = static_cast<int64_t>(static_cast<double>(features) *
                                    rotated_share(config, scaling, *default_share));
    if (features == 0 || features % 2 != 0)
      config.reject("partial_rotary_factor",
                    fmt::format("so {} features are rotated, and they come in pairs", features));
  }
  return scaled_rope(config, scaling, features, max_positions, theta);
}

RopeConfig read_rope_of_type(const Settings& config, const std::string& type, int64_t features,
                             int64_t max_positions, const char* theta_key, double default_theta) {
  const Settings all = config.section("rope_parameters");
  if (all.has("rope_type") && !all.has(type)) {
    all.reject("rope_type",
               "and this family needs the parameters of each type of layer, under full_attention "
               "and sliding_attention");
  }
  const Settings own = all.section(type);
  const bool is_scaled = type == "full_attention" && config.is_set("rope_scaling");
  const Settings scaling = is_scaled ? config.section("rope_scaling") : own;
  const double theta = scaling.positive(
      "rope_theta", own.positive("rope_theta", config.positive(theta_key, default_theta)));
  if (scaling.text("rope_type", "") != "proportional") require_whole_heads(config, scaling);
  return scaled_rope(config, scaling, features, max_positions, theta);
}

Tensor rope_angles(const RopeConfig& rope, int64_t positions) {
  const int64_t half = std::ssize(rope.frequencies);
  Tensor table = Tensor::on_host(DType::kF32, rope.table_rows(positions), 2 * half);
  for (int64_t r = 0; r < table.rows; ++r) {
    const bool is_long = !rope.long_frequencies.empty() && r >= rope.short_positions();
    const int64_t position = is_long ? r - rope.short_positions() : r;
    const int64_t laps = rope.growth != 0 ? position / rope.trained_positions : 0;
    const float magnitude =
        rope.magnitude * (1 + rope.growth * std::log1p(static_cast<float>(laps)));
    float* row = table.row<float>(r);
    for (int64_t i = 0; i < half; ++i) {
      const float angle =
          static_cast<float>(position) * (is_long ? rope.long_frequencies : rope.frequencies)[i];
      row[i] = magnitude * std::cos(angle);
      row[half + i] = magnitude * std::sin(angle);
    }
  }
  return table;
}

}  // namespace weft
