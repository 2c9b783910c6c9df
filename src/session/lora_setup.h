#pragma once

#include "pretrained/model_files.h"
#include "session/job_config.h"

namespace weft {

// Gives `files` the adapter that the options ask for. If it has one, they must agree with it.
void add_adapter(const LoraOptions& wanted, ModelFiles& files);

// The options as a command line has them, each after a space.
std::string as_flags(const LoraOptions& options);

}  // namespace weft
