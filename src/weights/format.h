#pragma once

// A format says how parameters are held on a device, and how a linear layer multiplies by one.

#include "ops/arena_rows.h"
#include "weights/parameter.h"

namespace weft {

// What a weight is multiplied with: a linear layer's input, or its output's gradient.
struct Operand {
  Tensor values;
  ops::Quantized converted;  // If the format converts its operands.
};

// The values around a linear layer that a format may convert: its input, the slopes of an
// activation that follows it, and its output's gradient.
enum class Role : uint8_t { kInput, kSlopes, kGradient };

// One parameter on the device. This class holds it plainly, and formats derive from it.
class DeviceParameter {
 public:
  virtual ~DeviceParameter() = default;

  // Both are set while the parameter's unit is open. A frozen one has no gradient.
  Tensor value, grad;
  bool grad_is_zero = true;  // See Weights::must_add_to_grad().

  // Called once, when a frozen parameter has been loaded. A format may then overwrite `value`.
  virtual void settle(Backend& /*backend*/, Arena& /*arena*/) {}
  // Called before the first use of a new `value`, and when `value` has been given up.
  virtual void prepare(Backend& /*backend*/, Arena& /*arena*/) {}
  virtual void release() {}
  // Called before a head's backward. Most uses of a table have none, and need nothing prepared.
  virtual void prepare_head(Backend& /*backend*/, Arena& /*arena*/) {}
  // Held between steps, beside `value`.
  virtual int64_t extra_bytes() const { return 0; }

  // A linear layer's weight in the activations' type, for as long as the result is kept.
  virtual Tensor matrix(const Rows& /*rows*/) const { return value; }

  // Runs a matmul that one of the functions below gave, with what is fused into it.
  virtual void multiply(const Rows& rows, ops::FusedMatmul op) const {
    rows.run(op.is_plain() ? ops::Op(std::move(op.matmul)) : ops::Op(std::move(op)));
  }

  // If the format converts its operands, the caller does that, into the room that rounding() gives.
  // The weight's gradient reads only their transposes.
  virtual bool converts_operands() const { return false; }
  virtual ops::Rounding rounding(const Rows& /*rows*/, Role /*role*/, bool /*transposes*/) const {
    return {};
  }

  // A linear layer's three matmuls, for the caller to give an output and run: x Wᵀ, grad W, and
  // gradᵀ x.
  virtual ops::Matmul forward(const Rows& rows, const Operand& x) const {
    return {.a = x.values, .b = matrix(rows)};
  }
  virtual ops::Matmul input_gradient(const Rows& rows, const Operand& grad_out) const {
    return {.form = ops::MatmulForm::kAB, .a = grad_out.values, .b = matrix(rows)};
  }
  virtual ops::Matmul weight_gradient(const Operand& grad_out, const Operand& x) const {
    return {.form = ops::MatmulForm::kAtB, .a = grad_out.values, .b = x.values};
  }
};

struct Format {
  struct Use {
    bool is_resident;   // `value` stays on the device between uses.
    bool has_backward;  // Gradients flow through it, though it may be frozen.
  };

  DType storage;  // Of `value`.
  std::unique_ptr<DeviceParameter> (*hold)(const Parameter& parameter, Backend& backend, Use use);
  // The length of `value` as one row, in a format in which it isn't the parameter's matrix.
  int64_t (*packed_size)(const Parameter& parameter) = nullptr;
};

// The format of a job with this --precision.
Format format_for(DType precision);

}  // namespace weft
