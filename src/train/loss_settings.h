#pragma once

// What users can set of the objectives. The defaults are TRL's.

#include <optional>

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// GRPO's.
struct PolicySettings {
  // What the sum of the tokens' losses is divided by.
  enum class Type : uint8_t {
    kDapo,    // The step's tokens.
    kGrpo,    // Each completion's tokens, and then the step's completions.
    kDrGrpo,  // The step's completions times --max-tokens.
    kCispo,   // As DAPO, but a clipped ratio only weighs its token, which still has a gradient.
  };

  Type type = Type::kDapo;
  double epsilon = 0.2;                // A ratio is clipped below at 1 - epsilon,
  std::optional<double> epsilon_high;  // and above at 1 + this. CISPO's limit is this itself.
  bool sequence_ratio = false;         // GSPO: all of a completion's tokens share their mean ratio.
  double kl_beta = 0;
  int64_t max_tokens = 1;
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
