#pragma once

#include "model/config.h"

namespace weft {

// families/NAME.cpp defines read_NAME(), for the model_type NAME. The build lists those files.
#define WEFT_ENTRY(name) ModelConfig read_##name(const Settings& json);
#include "families.inc"
#undef WEFT_ENTRY

}  // namespace weft
