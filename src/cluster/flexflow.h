#pragma once

#include "cluster/key_file.h"
#include "cluster/machine.h"

namespace weft {

// A machine file of FlexFlow's, with FlexFlow's meaning. It says nothing of the device.
Machine read_flexflow_machine(const Path& path, const std::vector<KeyLine>& lines);

}  // namespace weft
