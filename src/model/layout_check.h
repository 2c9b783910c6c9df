#pragma once

#include "model/config.h"
#include "parallel/layout.h"

namespace weft {

// Why the model can't be trained in this layout, or "" if it can.
std::string layout_problem(const ModelConfig& config, const Layout& layout, int64_t accum);

// Every tp that the model can have divides this.
int most_tensor_ranks(const ModelConfig& config);

// Refuses a layout that can't work on `ranks` ranks, with the reason and the nearest that can.
void check_layout(const ModelConfig& config, const Layout& layout, int64_t accum, int ranks);

}  // namespace weft
