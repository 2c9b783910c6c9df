#pragma once

// What generation does with the head's logits, besides sampling from them.

#include "kernels/launch.h"
#include "kernels/rank.h"
#include "ops/signature.h"

namespace weft::ops {

// fp32 [rows, at least vocab]. The columns past the vocabulary are padding.
inline Argument logit_rows(Tensor& logits, Access access, int64_t vocab) {
  return shaped("logits", logits, access, kF32, logits.rows, std::max(vocab, logits.cols));
}

struct LogitEdit {
  int32_t row, token;
  float penalty = 1;  // Divides a positive logit, and multiplies a negative one.
  float bias = 0;     // Is then added.
};

// A mask has a bit for each token, from the lowest bit of its first word on.
WEFT_SCALAR int64_t mask_words(int64_t vocab) { return (vocab + 31) / 32; }

// Applies the edits, and gives -infinity to each token whose bit is 0 in its row's mask.
struct EditLogits {
  int64_t vocab = 0;
  Tensor logits;
  Tensor edits;  // Optional: a list of LogitEdit, of which no two are of the same logit.
  // Optional, and together. Mask i is for the row masked[i].
  Tensor masked;  // int32 [1, count]
  Tensor masks;   // int32 [count, mask_words(vocab)]

  Signature signature() {
    return {"edit_logits",
            {logit_rows(logits, kUpdate, vocab),
             optional(records<LogitEdit>("edits", edits, edits.rows)),
             optional(indices("masked", masked, masks.rows), present(masks)),
             optional(shaped("masks", masks, kRead, kI32, masked.cols, mask_words(vocab)),
                      present(masked))},
            elements(edits) + 32 * elements(masks)};
  }
};

// Of the softmax of each row's logits / temperature: the log-probability of the row's token, and
// then those of its likeliest tokens, in falling order and with the lowest id first in a tie.
struct LogProbabilities {
  int64_t vocab = 0;
  Tensor logits;
  Tensor temperatures;  // fp32 [1, rows]. A row whose temperature is 0 gets zeros.
  Tensor tokens;        // int32 [1, rows]. So does one whose token is -1.
  Tensor values;        // fp32 [rows, 1 + count], where count is at most `vocab`.
  Tensor likeliest;     // int32 [rows, count]. Absent if count is 0.

  Signature signature() {
    return {"log_probabilities",
            {logit_rows(logits, kRead, vocab),
             shaped("temperatures", temperatures, kRead, kF32, 1, logits.rows),
             indices("tokens", tokens, logits.rows),
             optional(shaped("likeliest", likeliest, kWrite, kI32, logits.rows, values.cols - 1),
                      values.cols > 1),
             shaped("values", values, kWrite, kF32, logits.rows, values.cols)},
            elements(logits)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::EditLogits& op) {
  const TypedView<float> logits = op.logits;
  if (op.edits) {
    const ops::LogitEdit* edits = ops::records_in<ops::LogitEdit>(op.edits);
    for_each_element(launcher, 1, op.edits.rows, [=] WEFT_DEVICE(int64_t, int64_t i) {
      const ops::LogitEdit edit = edits[i];
      float& logit = logits(edit.row, edit.token);
      logit = (logit < 0 ? logit * edit.penalty : logit / edit.penalty) + edit.bias;
    });
  }
  if (!op.masks) return;
  const TypedView<int32_t> masked = op.masked, masks = op.masks;
  for_each_element(launcher, op.masks.rows, op.vocab, [=] WEFT_DEVICE(int64_t i, int64_t id) {
    if ((static_cast<uint32_t>(masks(i, id / 32)) >> id % 32 & 1) == 0)
      logits(masked[i], id) = -INFINITY;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::LogProbabilities& op) {
  const TypedView<float> logits = op.logits, temperatures = op.temperatures, values = op.values;
  const TypedView<int32_t> tokens = op.tokens, likeliest = op.likeliest;
  const int vocab = op.vocab, count = op.values.cols - 1;
  for_each_row(launcher, op.logits.rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    const float temperature = temperatures[r];
    if (temperature == 0 || tokens[r] < 0) {
      team.each(1 + count, [&](int i) { values(r, i) = 0; });
      team.each(count, [&](int i) { likeliest(r, i) = 0; });
      return;
    }
    const float peak = team.largest(vocab, [&](int id) { return logits(r, id); });
    const auto scaled = [&](int id) { return (logits(r, id) - peak) / temperature; };
    const float log_total = logf(team.sum(vocab, [&](int id) { return expf(scaled(id)); }));
    if (team.leads()) values(r, 0) = scaled(tokens[r]) - log_total;
    uint64_t last = ~uint64_t{0};
    for (int i = 0; i < count; ++i) {
      uint64_t next = 0;
      team.each(vocab, [&](int id) {
        const uint64_t rank = rank_with_index(logits(r, id), id);
        next = rank < last && rank > next ? rank : next;
      });
      last = team.maximum(next);
      if (!team.leads()) continue;
      likeliest(r, i) = index_in(last);
      values(r, 1 + i) = scaled(index_in(last)) - log_total;
    }
  });
}

}  // namespace weft::kernels
