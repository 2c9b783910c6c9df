// Chooses the form, the tiles and the epilogue of matmul_kernel.cuh for a FusedMatmul.

#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/hopper/matmul_kernel.cuh"

namespace weft::cuda::hopper {
namespace {

// The clusters take their tiles in waves. A wave of narrower tiles is quicker, but not in
// proportion. Experts' weights come from memory and not from the cache, so they gain more from a
// middle tile's longer ring. Only the device knows their rows, so their waves can't be counted.
template <class F, class Epilogue>
void launch_plain(Device& device, const ops::FusedMatmul& op, const Epilogue& epilogue) {
  const Tensor& out = op.matmul.out;
  const bool grouped = ops::present(op.matmul.groups);
  const auto waves = [&](int cols) {
    const int64_t across = ceil_div(out.cols, cols);
    if (grouped) return across;
    return ceil_div(ceil_div(out.rows, kRows) * across, device.multiprocessors() / 2 * 2);
  };
  const double full = waves(kFullTile), middle = (grouped ? 0.78 : 0.82) * waves(kMiddleTile),
               half = kHalfTileTime * waves(kHalfTile);
  if (out.cols <= kHalfTile || half < std::min(middle, full))
    return launch_matmul<F, kHalfTile>(device, op, epilogue);
  if (middle < full) return launch_matmul<F, kMiddleTile>(device, op, epilogue);
  launch_matmul<F>(device, op, epilogue);
}

// Each of these launches the matmul with one kind of epilogue, if there is a kernel for the two.

template <class F, class Op>
bool launch_with(Device& /*device*/, const ops::FusedMatmul& /*op*/, const Op& /*after*/) {
  return false;
}

template <class F>
bool launch_with(Device& device, const ops::FusedMatmul& op, const std::monostate& /*after*/) {
  if constexpr (F::kBackward) {
    if (op.matmul.accumulate) return launch_plain<F>(device, op, Accumulate{op.matmul.out}), true;
  }
  return launch_plain<F>(device, op, Store{{}, op.matmul.out}), true;
}

template <std::same_as<Form<false, false>> F>
bool launch_with(Device& device, const ops::FusedMatmul& op, const ops::Activation& after) {
  const int width = static_cast<int>(after.out.cols);
  const bool is_in_place = after.out.data() == after.in.data<Bf16>() + width;
  return (is_in_place || !ops::result_replaces_up(after.kind, after.gated())) &&
         can_pack({after.out}, 8) &&
         with_usual_activation(after, [&]<Nonlinearity kKind, bool kGated>() {
           launch_matmul<F>(device, op,
                            Activate<kKind, kGated>{{}, op.matmul.out, after.out, width});
         });
}

template <std::same_as<Form<true, false>> F>
bool launch_with(Device& device, const ops::FusedMatmul& op, const ops::ActivationBackward& after) {
  const Tensor& out = op.matmul.out;
  if (after.grad_in_sum && (after.gated() || after.dots)) return false;
  const Tensor& sums = after.dots ? after.dots : after.grad_in_sum;
  return !(sums && device.is_deterministic()) &&
         can_pack({after.in, after.grad_in, after.out, after.grad_in_sum}, 8) &&
         with_usual_activation(after, [&]<Nonlinearity kKind, bool kGated>() {
           const auto launch = [&]<bool kDots>() {
             launch_matmul<F>(device, op,
                              Differentiate<kKind, kGated, kDots>{
                                  after.in, after.grad_in, after.out ? after.out : out,
                                  static_cast<int>(out.cols), sums.data<float>()});
           };
           after.dots ? launch.template operator()<true>() : launch.template operator()<false>();
         });
}

template <class F, class Op>
  requires(F::kFp8 && std::same_as<Op, std::conditional_t<F::kBackward, ops::Fp8ActivationBackward,
                                                          ops::Fp8Activation>>)
bool launch_with(Device& device, const ops::FusedMatmul& op, const Op& after) {
  return !op.matmul.groups &&
         fp8::with_rounding(device, after,
                            [&]<class Round>(const Round& round, fp8::Scales scales) {
                              scales.launch_twice([&](const fp8::Scales& now) {
                                launch_matmul<F>(device, op, Rounded<Round>{round, now});
                              });
                            });
}

template <class F>
bool launch_as(Device& device, const ops::FusedMatmul& op) {
  return std::visit([&](const auto& after) { return launch_with<F>(device, op, after); },
                    op.epilogue);
}

bool is_backward(const ops::Matmul& op) {
  return op.form == ops::MatmulForm::kAB || op.a.dtype == DType::kE5M2;
}

}  // namespace

// With fewer rows than a cluster's tile, cuBLAS's smaller tiles fill the device better.
bool takes(const Device& device, const ops::Matmul& op) {
  const bool is_narrow = op.out.cols <= kHalfTile;  // As LoRA's are, which alone have a scale.
  const bool has_types =
      is_fp8(op.a.dtype) ? op.b.dtype == DType::kE4M3 : op.a.dtype == DType::kBF16;
  return device.info().fuses && has_types && op.out.dtype == DType::kBF16 &&
         op.form != ops::MatmulForm::kAtB && (is_backward(op) ? !op.bias : !op.accumulate) &&
         (op.scale == 1 || is_narrow) && op.out.rows >= 2 * kRows &&
         can_pack({op.a, op.b}, 16 / size_of(op.a.dtype)) && can_pack({op.out, op.bias}, 8);
}

bool multiply(Device& device, const ops::FusedMatmul& op) {
  using enum ops::MatmulForm;
  const ops::Matmul& main = op.matmul;
  if (!takes(device, main) || (op.lora_a && op.lora_form != (is_backward(main) ? kAB : kABt)) ||
      !can_pack({op.lora_a, op.lora_b}, 8))
    return false;
  if ((main.scale != 1 || main.accumulate) && op.has_epilogue()) return false;
  if (is_fp8(main.a.dtype))
    return (is_backward(main) ? launch_as<Form<true, true>> : launch_as<Form<false, true>>)(device,
                                                                                            op);
  return (is_backward(main) ? launch_as<Form<true, false>> : launch_as<Form<false, false>>)(device,
                                                                                            op);
}

}  // namespace weft::cuda::hopper
