#pragma once

#include "cluster/key_file.h"
#include "cluster/machine.h"

namespace weft {

// Reads a machine file in FlexFlow's format, which describes the links but not the device.
Machine read_flexflow_machine(const Path& path, const std::vector<KeyLine>& lines);

}  // namespace weft
