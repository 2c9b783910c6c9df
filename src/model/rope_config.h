#pragma once

#include "core/tensor.h"
#include "model/settings.h"

namespace weft {

struct RopeConfig {
  std::vector<float> frequencies;  // One for each pair of rotated features.
  float magnitude = 1;             // YaRN scales q and k.

  // What those were made from, for formats that state it.
  std::string scaling;
  float theta = 0, factor = 1;
  int64_t trained_positions = 0;
  bool is_usual_yarn = false;  // With the default ramp and magnitude.

  int64_t rotated_features() const { return 2 * std::ssize(frequencies); }
  // Scaling stretches the positions that a model was trained on, which config.json may still give.
  int64_t positions(int64_t max_positions) const;
  bool operator==(const RopeConfig& other) const {
    return frequencies == other.frequencies && magnitude == other.magnitude;
  }
};

// How much YaRN enlarges q and k when it stretches positions by `factor`.
double yarn_magnitude(double factor, double weight);

// The section of config.json with the rotation's parameters: Transformers 5's rope_parameters, or
// 4's rope_scaling.
Settings rope_parameters(const Settings& config);
// For a model that rotates `features` of each head, alike in all its layers.
RopeConfig read_rope(const Settings& config, int64_t features, int64_t max_positions,
                     double default_theta);
// From one such section, and the base of the frequencies.
RopeConfig read_rope(const Settings& config, const Settings& scaling, int64_t features,
                     int64_t max_positions, double theta);

// ops::Rope's table, on the host: fp32 [positions, rotated features].
Tensor rope_angles(const RopeConfig& rope, int64_t positions);

}  // namespace weft
