#pragma once

// What an operation costs on a device: a model by shape, corrected by what was measured nearby.

#include "cluster/machine.h"
#include "ops/op.h"

namespace weft {

// All that an operation's time depends on.
struct Work {
  std::string_view name;  // The operation's, and for a product its form: "matmul_atb_add".
  DType dtype;
  // A product's m, n and k, for one group. Attention's tokens × heads, keys that a sequence has,
  // and head size. Otherwise the rows, columns, and bytes moved for each element.
  std::array<double, 3> shape;
  double amount;        // FLOPs, or for a streaming operation bytes.
  double streamed = 0;  // The bytes of a product's activation, where that is a pass of its own.

  OperationFamily family() const { return family_of(name); }
  auto operator<=>(const Work&) const = default;
};

Work work_of(const ops::Op& op);

double seconds_of(const Work& work, const DeviceModel& device, const Software& software);

// The sample that makes seconds_of() give `seconds`.
MeasuredRate rate_of(const Work& work, double seconds, const DeviceModel& device);

// 0 if the device lacks the type.
double peak_flops(const DeviceModel& device, DType dtype);

}  // namespace weft
