#pragma once

#include "core/tensor.h"
#include "model/settings.h"

namespace weft {

struct RopeConfig {
  std::vector<float> frequencies;  // One for each pair of rotated features.
  // LongRoPE's, for every token of a sequence of more than `trained_positions`.
  std::vector<float> long_frequencies;
  float magnitude = 1;  // YaRN and LongRoPE scale q and k.
  // The magnitude gains the factor 1 + growth * ln(1 + floor(position / trained_positions)).
  float growth = 0;
  bool adjacent_pairs = false;  // As ops::Rope has it.

  // What those were made from, for formats that state it.
  std::string scaling;
  float theta = 0, factor = 1;
  int64_t trained_positions = 0;
  // Whether the ends of YaRN's ramp are the default ones, or those before they are truncated.
  enum class Ramp : uint8_t { kUsual, kUnrounded, kOther } ramp = Ramp::kUsual;

  int64_t rotated_features() const { return 2 * std::ssize(frequencies); }
  // Scaling stretches the positions that a model was trained on, which config.json may still give.
  int64_t positions(int64_t max_positions) const;
  // The table has the short frequencies' rows, and then the long ones'.
  int64_t short_positions() const { return long_frequencies.empty() ? 0 : trained_positions; }
  int64_t table_rows(int64_t positions) const {
    return positions > short_positions() ? short_positions() + positions : positions;
  }
  bool operator==(const RopeConfig& other) const {
    const auto effect = [](const RopeConfig& r) {
      return std::tuple(r.frequencies, r.long_frequencies, r.magnitude, r.growth, r.adjacent_pairs,
                        r.growth != 0 ? r.trained_positions : r.short_positions());
    };
    return effect(*this) == effect(other);
  }
};

// How much YaRN enlarges q and k when it stretches positions by `factor`.
double yarn_magnitude(double factor, double weight);

// The section of config.json with the rotation's parameters: Transformers 5's rope_parameters, or
// 4's rope_scaling.
Settings rope_parameters(const Settings& config);
// For a model that rotates alike in all its layers. Only a family with a `default_share` rotates a
// part of the `features` of a head, as partial_rotary_factor says.
RopeConfig read_rope(const Settings& config, int64_t features, int64_t max_positions,
                     double default_theta, std::optional<double> default_share = {});
// For the layers of one `type`, such as "full_attention". In Transformers 4's files, `theta_key`
// has their base, and rope_scaling is for the full layers alone.
RopeConfig read_rope_of_type(const Settings& config, const std::string& type, int64_t features,
                             int64_t max_positions, const char* theta_key, double default_theta);

// ops::Rope's table, on the host: fp32 [table_rows(positions), rotated features].
Tensor rope_angles(const RopeConfig& rope, int64_t positions);

}  // namespace weft
