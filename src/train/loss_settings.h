#pragma once

// What users can set of the objectives. The defaults are TRL's.

#include <optional>

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// For learning from the model's own completions.
struct PolicySettings {
  // TRL's loss types. docs/reinforcement-learning.md defines them.
  enum class Type : uint8_t { kDapo, kGrpo, kDrGrpo, kBnpo, kCispo, kSapo, kLuspo };
  // The rewards by whose standard deviation an advantage is divided.
  enum class Scale : uint8_t { kGroup, kBatch, kNone };

  Type type = Type::kDapo;
  Scale scale = Scale::kGroup;
  double epsilon = 0.2;  // A ratio is clipped below at 1 - epsilon.
  std::optional<double> epsilon_high;
  bool sequence_ratio = false;  // GSPO: a completion's tokens share their mean ratio.
  double kl_beta = 0;
  int64_t iterations = 1;  // Updates from each batch of completions.
  bool masks_truncated = false;
  int64_t max_tokens = 1;

  // Where a ratio is clipped above.
  double upper_limit() const {
    return type == Type::kCispo ? epsilon_high.value_or(5) : 1 + epsilon_high.value_or(epsilon);
  }
};

struct Teacher {
  ModelConfig config;
  Lora lora;
};

struct LossSettings {
  double beta = 0.1;  // Of the preference losses.
  double simpo_gamma = 0.5;
  double desirable_weight = 1, undesirable_weight = 1;  // KTO's.
  PolicySettings policy;
  std::optional<Teacher> teacher;
  double distill_beta = 1;  // As ops::Divergence has it.
  float temperature = 1;    // Divides the logits.
};

}  // namespace weft
