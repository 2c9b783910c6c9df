#pragma once

#include <variant>

#include "ops/fp8_activation.h"
#include "ops/matmul.h"

namespace weft::ops {

// The activation, if any, that follows a matmul.
using Epilogue = std::variant<std::monostate, Activation, ActivationBackward, Fp8Activation,
                              Fp8ActivationBackward>;

// Calls visit(the operation), if there is one.
template <class AnyEpilogue, class Visitor>
void visit_epilogue(AnyEpilogue& epilogue, const Visitor& visit) {
  std::visit(
      [&]<class Op>(Op& op) {
        if constexpr (!std::is_empty_v<Op>) visit(op);
      },
      epilogue);
}

// matmul.out (+)= matmul + lora_a · lora_b; then `epilogue`, which reads matmul.out. Any but an
// Activation leaves matmul.out undefined, unless that is also its `out`.
struct FusedMatmul {
  Matmul matmul;
  // Optional, together: the two sides of LoRA's matmul, in a's type, or bf16 if that is fp8. With
  // groups, lora_b is stacked as `b` is.
  Tensor lora_a, lora_b;
  Epilogue epilogue;
  MatmulForm lora_form = MatmulForm::kABt;

  // On its own. The main matmul then adds to its result.
  Matmul lora_term() const {
    return {.form = lora_form,
            .a = lora_a,
            .b = lora_b,
            .out = matmul.out,
            .groups = matmul.groups,
            .accumulate = matmul.accumulate};
  }

  bool has_epilogue() const { return !std::holds_alternative<std::monostate>(epilogue); }
  bool is_plain() const { return !lora_a && !has_epilogue(); }

  // Runs the parts one after another.
  template <class Run, class RunMain>
  void run_parts(const Run& run, const RunMain& run_main) const {
    Matmul main = matmul;
    // LoRA's matmul is memory-bound and the main one isn't, so it is the main one that reads `out`.
    if (lora_a) {
      run(lora_term());
      main.accumulate = true;
    }
    run_main(main);
    visit_epilogue(epilogue, run);
  }

  Signature signature() {
    Signature whole = matmul.signature();
    whole.name = "fused_matmul";
    const Tensor& out = matmul.out;
    const bool transposed = lora_form == MatmulForm::kABt;
    const DType type = storage_type(matmul.a.dtype);
    whole.arguments.push_back(
        optional(strided(shaped("lora_a", lora_a, kRead, type, out.rows, lora_a.cols))));
    whole.arguments.push_back(
        optional(shaped("lora_b", lora_b, kRead, type,
                        matmul.group_count() * (transposed ? out.cols : lora_a.cols),
                        transposed ? lora_a.cols : out.cols),
                 present(lora_a)));
    whole.flops += 2 * elements(out) * static_cast<double>(lora_a.cols);
    visit_epilogue(epilogue, [&]<class Op>(Op& op) {
      Signature own = op.signature();
      own.named("out").name = "activated";
      if (!std::is_same_v<Op, Activation>) {
        whole.named("out").access = kPrivate;
        own.named(std::is_same_v<Op, Fp8Activation> ? "in" : "grad_out").access = kPrivate;
      }
      whole.arguments.insert(whole.arguments.end(), own.arguments.begin(), own.arguments.end());
    });
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher, class Run>
void launch(Launcher& /*launcher*/, const ops::FusedMatmul& op, const Run& run) {
  op.run_parts(run, run);
}

}  // namespace weft::kernels
