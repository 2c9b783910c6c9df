#include "session/teacher.h"

#include "core/error.h"
#include "text/tokenizer.h"

namespace weft {
namespace {

void require_same_tokens(const ModelFiles& student, const ModelFiles& teacher) {
  const auto has_tokenizer = [](const ModelFiles& files) {
    return std::filesystem::exists(files.tokenizer_folder / "tokenizer.json");
  };
  if (!has_tokenizer(student) || !has_tokenizer(teacher)) return;
  const Tokenizer own = Tokenizer::load(student.tokenizer_folder);
  const Tokenizer other = Tokenizer::load(teacher.tokenizer_folder);
  for (int32_t id = 0; id < own.size(); ++id) {
    if (id < other.size() && own.token(id) == other.token(id)) continue;
    refuse(
        "--teacher {} has other tokens than the student, from id {} on. Choose a teacher of the "
        "same family, or train on its replies from weft generate --data.",
        teacher.name, id);
  }
}

}  // namespace

std::optional<ModelFiles> open_teacher(const JobConfig& config, const ModelFiles& student,
                                       Need need) {
  if (wanted_objective(config) != &objective_named("distill")) return {};
  if (config.teacher.empty()) refuse("--objective distill needs a --teacher.");
  if (!config.rollouts.on_policy && (config.rollouts.prompts || config.rollouts.generations))
    refuse("--prompts and --generations are for the student's own replies. Add --on-policy.");
  ModelFiles teacher = ModelFiles::open(config.teacher, need, "");
  if (need == Need::kWeights) require_same_tokens(student, teacher);
  if (teacher.config.vocab < student.config.vocab) {
    refuse("--teacher {} has a vocabulary of {}, and the student one of {}. It needs no fewer.",
           config.teacher, teacher.config.vocab, student.config.vocab);
  }
  return teacher;
}

void check_teacher_layout(const TrainerSettings& settings, const Layout& layout) {
  if (!settings.loss.teacher) return;
  if (layout.ranks() != layout.dp * layout.pp)
    refuse("distillation isn't implemented under tp or cp. Use dp, zero, pp or ep in --layout.");
  const ModelConfig& teacher = settings.loss.teacher->config;
  if (teacher.learned_positions() && settings.row_tokens > teacher.max_positions)
    refuse("the teacher has positions for {0} tokens. Add --seq {0}.", teacher.max_positions);
}

}  // namespace weft
