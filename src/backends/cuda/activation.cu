#include "backends/cuda/activation.cuh"

namespace weft::cuda {
namespace {

template <class T, int N, Nonlinearity kKind>
void forward(Device& device, const ops::Activation& op) {
  const Matrix<T, N> in = op.in, out = op.out;
  const Activator<kKind> f{op.kind};
  for_each_pack<N>(device, op.out.rows, op.out.cols,
                   [=, width = op.out.cols, gated = op.gated()] __device__(int64_t r, int64_t c) {
                     const Floats<N> x = in.load(r, c);
                     out.store(r, c, f.forward(gated, x, gated ? in.load(r, width + c) : x));
                   });
}

template <class T, int N, Nonlinearity kKind>
struct Backward {
  Matrix<T, N> in, grad_out, grad_in, out;
  Activator<kKind> f;
  int64_t width;
  bool gated;
  bool only_up = false;  // Stores nothing, and gives the gradient of `up` in place of the gate's.

  __device__ Floats<N> operator()(int64_t r, int64_t c) const {
    const Floats<N> x = in.load(r, c), grad = grad_out.load(r, c);
    const auto [result, grad_x, grad_up] =
        f.backward(gated, x, gated ? in.load(r, width + c) : x, grad);
    if (only_up) return grad_up;
    grad_in.store(r, c, grad_x);
    if (gated) grad_in.store(r, width + c, grad_up);
    if (out) out.store(r, c, result);
    return grad_x;
  }
};

template <class Visitor>
void with_kind(Nonlinearity kind, std::initializer_list<Tensor> tensors, const Visitor& visit) {
  with_packs(tensors, [&]<class T, int N>() {
    if constexpr (N == 8) {
      if (kind == Nonlinearity::kSilu)
        return visit.template operator()<T, N, Nonlinearity::kSilu>();
      if (kind == Nonlinearity::kGeluTanh)
        return visit.template operator()<T, N, Nonlinearity::kGeluTanh>();
    }
    visit.template operator()<T, N, kAnyNonlinearity>();
  });
}

}  // namespace

void execute(Device& device, const ops::Activation& op) {
  with_kind(op.kind, {op.in, op.out},
            [&]<class T, int N, Nonlinearity kKind>() { forward<T, N, kKind>(device, op); });
}

void execute(Device& device, const ops::ActivationBackward& op) {
  const auto launch = [&]<class T, int N, Nonlinearity kKind>() {
    const Backward<T, N, kKind> body{op.in,     op.grad_out,      op.grad_in, op.out,
                                     {op.kind}, op.grad_out.cols, op.gated()};
    if (!op.grad_in_sum) return for_each_pack<N>(device, op.in.rows, body.width, body);
    float* sums = op.grad_in_sum.data<float>();
    if (op.gated()) {  // A pass of its own: gated MLPs seldom have biases.
      auto first = body;
      first.only_up = true;
      for_each_pack_summing<N>(device, op.in.rows, body.width, sums + body.width, first);
    }
    for_each_pack_summing<N>(device, op.in.rows, body.width, sums, body);
  };
  with_kind(op.kind, {op.in, op.grad_out, op.grad_in, op.out}, launch);
}

}  // namespace weft::cuda
