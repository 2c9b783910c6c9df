#pragma once

#include "backends/cuda/device.h"

namespace weft::cuda::hopper {

// Whether the device is a Hopper, and the matmul one that the kernel has.
bool takes(const Device& device, const ops::Matmul& op);
// False, with nothing done, if it can't do the whole.
bool multiply(Device& device, const ops::FusedMatmul& op);
// The same, for a few rows, if thin::is_possible().
bool multiply_thin(Device& device, const ops::FusedMatmul& op);
// The same, for kAtB with groups.
bool multiply_down_groups(Device& device, const ops::Matmul& op);
// The same, for kAtB that adds to a few rows of fp32, as the gradient of LoRA's A does.
bool add_few_rows(Device& device, const ops::Matmul& op);
bool logit_loss(Device& device, const ops::LogitLoss& op);
bool low_rank_backward(Device& device, const ops::LowRankBackward& op);

}  // namespace weft::cuda::hopper
