#pragma once

// Distillation's loss: how far a student's distribution over the vocabulary is from a teacher's.

#include "ops/cross_entropy.h"

namespace weft::ops {

// One token's term of a divergence, and the term's derivative by the student's log-probability.
// That leaves out any multiple of the student's probability, which the softmax's backward cancels.
struct DivergenceTerm {
  float value, slope;
};

// From the student's and the teacher's log-probabilities of the token.
WEFT_SCALAR DivergenceTerm divergence_term(float beta, float student, float teacher) {
  const float p = expf(student), q = expf(teacher);
  if (beta == 0) return {q * (teacher - student), -q};
  if (beta == 1) return {p * (student - teacher), p * (student - teacher)};
  const float a = student + log1pf(-beta), b = teacher + logf(beta);
  const float mixture = fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
  const float own = (1 - beta) * p * (student - mixture);
  return {own + beta * q * (teacher - mixture), own};
}

// losses[i] = the divergence between softmax(logits[i]) and softmax(teacher[i]). With `weights`,
// the logits are then overwritten by their gradient, as in CrossEntropy.
struct Divergence {
  int64_t vocab = 0;  // Columns from here on are padding.
  // 0 is KL(teacher || student), and 1 is KL(student || teacher). Between them it is the
  // Jensen-Shannon divergence, with that share of the teacher in the mixture.
  float beta = 1;
  Tensor logits;
  Tensor teacher;  // fp32 [rows, at least vocab]
  Tensor weights;  // Optional, fp32 [1, rows].
  Tensor losses;   // fp32 [1, rows]
  float cap = 0;   // Of the student's logits.

  Signature signature() {
    return {"divergence",
            {shaped("teacher", teacher, kRead, kF32, logits.rows, std::max(vocab, teacher.cols)),
             optional(shaped("weights", weights, kRead, kF32, 1, logits.rows)),
             shaped("losses", losses, kWrite, kF32, 1, logits.rows),
             shaped("logits", logits, weights ? kUpdate : kRead, logits.dtype, logits.rows,
                    std::max(vocab, logits.cols))},
            elements(logits)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Divergence& op) {
  const CappedView student{op.logits, op.cap}, teacher{op.teacher, 0};
  const TypedView<float> weights = op.weights, losses = op.losses;
  const int vocab = op.vocab, padded = op.logits.cols;
  const float beta = op.beta;
  for_each_row(launcher, op.logits.rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    const float student_total = loss_terms(team, student, r, vocab, -1).logsumexp;
    const float teacher_total = loss_terms(team, teacher, r, vocab, -1).logsumexp;
    const auto term = [&](int id) {
      return ops::divergence_term(beta, student(r, id) - student_total,
                                  teacher(r, id) - teacher_total);
    };
    const float loss = team.sum(vocab, [&](int id) { return term(id).value; });
    if (team.leads()) losses[r] = loss;
    if (!weights) return;
    const float slopes = team.sum(vocab, [&](int id) { return term(id).slope; });
    team.each(padded, [&](int id) {
      if (id >= vocab) return student.stored.put(r, id, 0);
      const float logit = student(r, id);
      const float grad = term(id).slope - expf(logit - student_total) * slopes;
      student.stored.put(r, id, grad * weights[r] * ops::logit_cap_slope(student.cap, logit));
    });
  });
}

}  // namespace weft::kernels
