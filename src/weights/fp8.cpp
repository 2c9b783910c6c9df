#include "weights/fp8.h"

#include <utility>

namespace weft {
namespace {

constexpr int64_t kDepthStep = ops::Quantized::kDepthStep;
// Up to this width, rounding the logits' gradient takes as long as it saves in a head's two
// matmuls.
constexpr int64_t kNarrowHead = 768;

class Fp8Parameter : public DeviceParameter {
 public:
  Fp8Parameter(const Parameter& parameter, Backend& backend, Format::Use use)
      : parameter_(parameter),
        has_backward_(use.has_backward),
        replaces_value_(use.is_resident && parameter.frozen && !parameter.is_read_as_matrix),
        last_scales_(backend.zeros(DType::kF32, 1, kScales)) {
    if (replaces_value_) {
      weight_.scale = backend.allocate(DType::kF32, 1, 1);
    } else if (use.is_resident) {
      allocate([&](int64_t bytes) { return backend.allocate(bytes); });
    }
  }

  // The fp8 matrix and its transpose take just the room of the bf16 one.
  void settle(Backend& backend, Arena& arena) override {
    if (!replaces_value_) return;
    const Tensor loaded =
        Tensor::over(arena.take(value.bytes()), value.dtype, value.rows, value.cols);
    backend.run(ops::Copy{value, loaded});
    place(value.memory, value.slice_rows(value.rows / 2, value.rows / 2).memory);
    backend.run(ops::Quantize{loaded, {weight_, last_scale(kWeight)}});
  }
  void prepare(Backend& backend, Arena& arena) override {
    is_stale_ = !replaces_value_;
    if (!parameter_.is_head) refresh(backend, arena);
  }
  void prepare_head(Backend& backend, Arena& arena) override { refresh(backend, arena); }
  void release() override { weight_ = {}; }
  int64_t extra_bytes() const override {
    return replaces_value_ ? 0 : weight_.values.bytes() + weight_.transposed.bytes();
  }

  bool converts_operands() const override { return true; }
  ops::Rounding rounding(const Rows& rows, Role role, bool transposes) const override {
    const DType type = role == Role::kGradient ? DType::kE5M2 : DType::kE4M3;
    const int64_t cols = role == Role::kInput ? parameter_.cols : parameter_.rows;
    ops::Quantized out;
    if (transposes) {
      const Tensor room = rows.fixed(type, cols, round_up(rows.capacity, kDepthStep));
      out.transposed = Tensor::over(room.memory, type, cols, round_up(rows.count, kDepthStep));
    }
    out.scale = rows.fixed(DType::kF32, 1, 1);
    out.values = rows.matrix(cols, type);
    return {out, last_scale(static_cast<int>(role)), !rows.backend->info().repeats};
  }

  ops::Matmul forward(const Rows& /*rows*/, const Operand& x) const override {
    return {.a = x.converted.values,
            .b = weight_.values,
            .a_scale = x.converted.scale,
            .b_scale = weight_.scale};
  }
  ops::Matmul input_gradient(const Rows& /*rows*/, const Operand& grad_out) const override {
    return {.a = grad_out.converted.values,
            .b = weight_.transposed,
            .a_scale = grad_out.converted.scale,
            .b_scale = weight_.scale};
  }
  ops::Matmul weight_gradient(const Operand& grad_out, const Operand& x) const override {
    return {.a = grad_out.converted.transposed,
            .b = x.converted.transposed,
            .a_scale = grad_out.converted.scale,
            .b_scale = x.converted.scale};
  }

 private:
  static constexpr int kWeight = 3, kScales = 4;  // Each Role has a scale before the weight's.
  Tensor last_scale(int of) const { return last_scales_.slice_cols(of, 1); }

  void refresh(Backend& backend, Arena& arena) {
    if (!std::exchange(is_stale_, false)) return;
    if (!weight_.scale) allocate([&](int64_t bytes) { return arena.take(bytes); });
    backend.run(ops::Quantize{value, {weight_, last_scale(kWeight)}});
  }
  // An fp8 matmul has only the form a bᵀ, so the backward pass needs the transpose too. A head
  // keeps nothing else.
  void place(Memory values, Memory transposed) {
    const Parameter& p = parameter_;
    if (!p.is_head) weight_.values = Tensor::over(std::move(values), DType::kE4M3, p.rows, p.cols);
    if (has_backward_)
      weight_.transposed = Tensor::over(std::move(transposed), DType::kE4M3, p.cols, p.rows);
  }
  void allocate(const std::function<Memory(int64_t)>& take) {
    Memory values = parameter_.is_head ? Memory() : take(parameter_.size());
    place(std::move(values), has_backward_ ? take(parameter_.size()) : Memory());
    weight_.scale = Tensor::over(take(sizeof(float)), DType::kF32, 1, 1);
  }

  const Parameter& parameter_;
  bool has_backward_, replaces_value_, is_stale_ = false;
  Tensor last_scales_;  // fp32 [1, kScales]: see ops::Rounding.
  ops::Quantized weight_;
};

}  // namespace

std::unique_ptr<DeviceParameter> hold_with_fp8_copy(const Parameter& parameter, Backend& backend,
                                                    Format::Use use) {
  const bool is_costly_head =
      parameter.is_head && !parameter.frozen && parameter.cols > kNarrowHead;
  if ((parameter.is_projection || is_costly_head) && parameter.rows % kDepthStep == 0 &&
      parameter.cols % kDepthStep == 0)
    return std::make_unique<Fp8Parameter>(parameter, backend, use);
  return std::make_unique<DeviceParameter>();
}

}  // namespace weft
