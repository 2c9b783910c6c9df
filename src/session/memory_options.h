#pragma once

// The options that save memory and leave a job's results unchanged, to and from its settings.

#include "session/job_config.h"

namespace weft {

// A tile of this many tokens keeps a GPU's matmuls at their full speed.
constexpr int64_t kUsualMlpTile = 4096;

// Sets what the user gave. Refuses options that contradict each other.
void apply_memory_options(const StepOptions& given, TrainerSettings& settings);

// Nothing for --offload auto.
std::optional<Offload> given_offload(const StepOptions& given);
std::vector<std::string_view> names_of(const Offload& offload);

// Such as {"--recompute full", "--offload activations"}, without those that `given` has.
std::vector<std::string> memory_flags(const TrainerSettings& settings,
                                      const StepOptions& given = {});

}  // namespace weft
