#pragma once

#include "weights/format.h"

namespace weft {

// The fp8 format. Values stay in bf16, and a projection also has a copy in e4m3 to multiply with,
// which replaces them if it is frozen. A wide head that is trained has one for its backward alone.
// Their inputs are rounded to e4m3 as they come, and their gradients to e5m2.
std::unique_ptr<DeviceParameter> hold_with_fp8_copy(const Parameter& parameter, Backend& backend,
                                                    Format::Use use);

}  // namespace weft
