#pragma once

// A gate whose two sides come from different places. Every tensor may be a slice of columns.

#include "ops/activation.h"

namespace weft::ops {

// out = f(gate) * in
struct Gate {
  Nonlinearity kind = Nonlinearity::kSigmoid;
  Tensor gate, in, out;

  Signature signature() {
    return {"gate",
            {strided(like("gate", gate, kRead, in)), strided(like("in", in, kRead, in)),
             strided(like("out", out, kWrite, in))},
            elements(in)};
  }
};

struct GateBackward {
  Nonlinearity kind = Nonlinearity::kSigmoid;
  Tensor gate, in, grad_out;
  Tensor grad_gate, grad_in;

  Signature signature() {
    return {"gate_backward",
            {strided(like("gate", gate, kRead, in)), strided(like("in", in, kRead, in)),
             strided(like("grad_out", grad_out, kRead, in)),
             strided(like("grad_gate", grad_gate, kWrite, in)),
             strided(like("grad_in", grad_in, kWrite, in))},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Gate& op) {
  const ops::Nonlinearity kind = op.kind;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.gate, op.in, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto gate, auto in, auto out) {
                  out.store(r, c, activate(kind, gate.load(r, c)).values * in.load(r, c));
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::GateBackward& op) {
  const ops::Nonlinearity kind = op.kind;
  for_each_pack(launcher, op.in.rows, op.in.cols,
                {op.gate, op.in, op.grad_out, op.grad_gate, op.grad_in},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto gate, auto in, auto grad_out,
                                auto grad_gate, auto grad_in) {
                  const auto f = activate(kind, gate.load(r, c));
                  const auto x = in.load(r, c), grad = grad_out.load(r, c);
                  grad_gate.store(r, c, grad * x * f.slopes);
                  grad_in.store(r, c, grad * f.values);
                });
}

}  // namespace weft::kernels
