#pragma once

#include "ops/backend.h"

namespace weft {

// Plain loops that sum in double: slow, and the oracle for every other back end.
std::unique_ptr<Backend> open_reference();

}  // namespace weft
