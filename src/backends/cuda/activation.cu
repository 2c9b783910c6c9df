// The activations of MLPs in bf16, with the GPU's approximate exponential.

#include "backends/cuda/activation.cuh"
#include "backends/cuda/totals.cuh"

namespace weft::cuda {
namespace {

constexpr int N = 8;

template <Nonlinearity kKind>
void forward(Device& device, const ops::Activation& op) {
  const Matrix<Bf16, N> in = op.in, out = op.out;
  for_each_pack<N>(
      device, op.out.rows, op.out.cols,
      [=, width = op.out.cols, gated = op.gated()] __device__(int64_t r, int64_t c) {
        const Floats<N> x = in.load(r, c);
        out.store(r, c, Activator<kKind>().forward(gated, x, gated ? in.load(r, width + c) : x));
      });
}

template <Nonlinearity kKind>
struct Backward {
  Matrix<Bf16, N> in, grad_out, grad_in, out;
  int64_t width;
  bool gated;
  bool only_up = false;  // Stores nothing, and gives the gradient of `up` in place of the gate's.

  __device__ Floats<N> operator()(int64_t r, int64_t c) const {
    const Floats<N> x = in.load(r, c), grad = grad_out.load(r, c);
    const auto [result, grad_x, grad_up] =
        Activator<kKind>().backward_from_saved(gated, x, gated ? in.load(r, width + c) : x, grad);
    if (only_up) return grad_up;
    grad_in.store(r, c, grad_x);
    if (gated) grad_in.store(r, width + c, grad_up);
    if (out) out.store(r, c, result);
    return grad_x;
  }
};

// Calls visit.operator()<kind>() and returns true, if the kernels suit the arguments.
template <class Visitor>
bool with_kind(Nonlinearity kind, std::initializer_list<Tensor> tensors, const Visitor& visit) {
  if (tensors.begin()->dtype != DType::kBF16 || !can_pack(tensors, N)) return false;
  if (kind == Nonlinearity::kSilu) {
    visit.template operator()<Nonlinearity::kSilu>();
  } else if (kind == Nonlinearity::kGeluTanh) {
    visit.template operator()<Nonlinearity::kGeluTanh>();
  } else if (kind == Nonlinearity::kClampedSwiglu) {
    visit.template operator()<Nonlinearity::kClampedSwiglu>();
  } else if (kind == Nonlinearity::kRelu2) {
    visit.template operator()<Nonlinearity::kRelu2>();
  } else {
    return false;
  }
  return true;
}

}  // namespace

bool execute(Device& device, const ops::Activation& op) {
  return with_kind(op.kind, {op.in, op.out},
                   [&]<Nonlinearity kKind>() { forward<kKind>(device, op); });
}

bool execute(Device& device, const ops::ActivationBackward& op) {
  const auto launch = [&]<Nonlinearity kKind>() {
    const Backward<kKind> body{op.in,  op.grad_out,      op.grad_in,
                               op.out, op.grad_out.cols, op.gated()};
    if (!op.grad_in_sum) return for_each_pack<N>(device, op.in.rows, body.width, body);
    float* sums = op.grad_in_sum.data<float>();
    if (op.gated()) {  // A pass of its own: gated MLPs seldom have biases.
      auto first = body;
      first.only_up = true;
      for_each_pack_summing<N>(device, op.in.rows, body.width, sums + body.width, first);
    }
    for_each_pack_summing<N>(device, op.in.rows, body.width, sums, body);
  };
  return !op.dots && with_kind(op.kind, {op.in, op.grad_out, op.grad_in, op.out}, launch);
}

}  // namespace weft::cuda
