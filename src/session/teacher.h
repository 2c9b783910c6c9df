#pragma once

#include "pretrained/model_files.h"
#include "session/job_config.h"

namespace weft {

// If the job distills. With Need::kWeights it also refuses one whose tokens aren't the student's.
std::optional<ModelFiles> open_teacher(const JobConfig& config, const ModelFiles& student,
                                       Need need);

// Refuses a layout under which no rank has a token's logits for the whole vocabulary.
void check_teacher_layout(const TrainerSettings& settings, const Layout& layout);

}  // namespace weft
