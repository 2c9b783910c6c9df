// Distillation: at each token of a reply, the student learns the teacher's distribution over the
// whole vocabulary. The teacher is whole on each rank that has the student's head, and its
// activations pass through the student's arena.

#include "train/next_token_loss.h"

namespace weft {
namespace {

constexpr int64_t kTeacherRows = 512;  // Whose logits exist at once.

struct TeacherModel {
  TeacherModel(const LossSetup& setup, const Teacher& teacher)
      : decoder(teacher.config, teacher.lora, Groups::alone().place, false),
        weights(setup.model.weights.backend(), setup.model.arena, Groups::alone(),
                storage_type(setup.precision), decoder.units()),
        rope_tables(decoder.rope_tables(weights.backend(), setup.row_tokens)) {}

  const Decoder decoder;
  Weights weights;
  std::vector<Tensor> rope_tables;
};

class DistillationLoss : public NextTokenLoss {
 public:
  explicit DistillationLoss(const LossSetup& setup)
      : NextTokenLoss(setup), settings_(setup.settings) {
    const MeshCoordinate& place = setup.model.weights.groups().place;
    if (place.holds_chunk(place.layout.chunks() - 1)) teacher_.emplace(setup, *settings_.teacher);
  }

  Weights* teacher_weights() override { return teacher_ ? &teacher_->weights : nullptr; }

  void score(const HeadInput& head) override {
    auto& [decoder, weights, rope_tables] = *teacher_;
    const Rows tokens = weights.token_rows(head.micro.batch.size(), head.rows.capacity);
    Pass pass{.tokens = tokens,
              .weights = weights,
              .inputs = upload_inputs(tokens, {}, decoder.config(), {.batch = head.micro.batch}),
              .rope_tables = rope_tables,
              .temperature = settings_.temperature};
    const Tensor hidden = [&] {
      const Scope scope(*tokens.backend, "teacher");
      return teacher_->decoder.forward(pass, 0, {})[0];
    }();
    const Tensor room = tokens.fixed(DType::kF32, std::min(kTeacherRows, tokens.capacity),
                                     VocabularyShard(decoder.config().vocab, {}).padded);
    score_by(head, [&](const ops::CrossEntropy& student, int64_t first) {
      for (int64_t row = 0; row < student.logits.rows; row += room.rows) {
        const int64_t count = std::min(room.rows, student.logits.rows - row);
        const Tensor logits = room.slice_rows(0, count);
        teacher_->decoder.logits(pass, hidden.slice_rows(first + row, count), logits);
        head.rows.run(ops::Divergence{
            .vocab = student.vocab,
            .beta = static_cast<float>(settings_.distill_beta),
            .logits = student.logits.slice_rows(row, count),
            .teacher = logits,
            .weights = student.weights ? student.weights.slice_cols(row, count) : Tensor(),
            .losses = student.losses.slice_cols(row, count),
            .cap = student.cap});
      }
    });
  }

 private:
  const LossSettings& settings_;
  std::optional<TeacherModel> teacher_;
};

}  // namespace

Objective distill_objective() {
  return {.name = "distill",
          .data = DataKind::kExamples,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 5e-5, .lora = 2e-4},
          .has_temperature = true,
          .make_loss = new_loss<DistillationLoss>};
}

}  // namespace weft
