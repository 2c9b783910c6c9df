#pragma once

#include "pretrained/gguf/model.h"

namespace weft {

// The keys and tables of a rotation.
void add_rope(GgufModel& model, const RopeConfig& rope);
// For the layers with a window, where they have a rotation of their own.
void add_window_rope(GgufModel& model, const RopeConfig& rope);

// The order in which llama.cpp needs the outputs of a projection to q or k, or nothing if that is
// the order they have. Each head is `dim` wide, and rotates its features from `first_rotated` on.
Indices rotary_order(const GgufModel& model, const RopeConfig& rope, int64_t heads, int64_t dim,
                     int64_t first_rotated = 0);

// Whether two factors differ only by fp32's rounding.
bool is_same_factor(double a, double b);

}  // namespace weft
