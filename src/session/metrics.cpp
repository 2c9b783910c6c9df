#include "session/metrics.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "data/shape.h"

namespace weft {

Json run_settings(const ModelFiles& model, const RunOptions& options, const Trainer& trainer,
                  const DeviceInfo& device, const LearningRate& rate) {
  constexpr int kVersion = 1;
  const TrainerSettings& t = trainer.settings();
  Json settings = {{"version", kVersion},
                   {"model", model.name},
                   {"from_scratch", options.from_scratch},
                   {"data", options.data.files},
                   {"objective", name_of(t.objective)},
                   {"device", device.description},
                   {"precision", name_of(t.dtype)},
                   {"layout", trainer.groups().place.layout.text()},
                   {"steps", rate.steps},
                   {"batch", t.batch},
                   {"accum", t.accum},
                   {"seq", options.dataset->row_length()},
                   {"lora", t.lora.rank},
                   {"lr", rate.peak},
                   {"schedule", name_of(rate.decay)},
                   {"warmup", rate.warmup},
                   {"min_lr", rate.least},
                   {"weight_decay", t.optimizer.weight_decay},
                   {"clip", t.optimizer.clip},
                   {"seed", options.data.seed}};
  if (t.lora.rank > 0) settings["lora_alpha"] = t.lora.alpha;
  if (t.objective == Objective::kDpo) settings["dpo_beta"] = t.dpo_beta;
  return settings;
}

void add_totals(Json& line, const std::string& prefix, const Totals& totals) {
  line[prefix + "loss"] = totals.mean_loss();
  if (totals.pairs == 0) return;
  line[prefix + "margin"] = totals.margin / totals.pairs;
  line[prefix + "accuracy"] = totals.correct / totals.pairs;
}

Json metrics_line(const RunState& state, const StepResult& result, double lr, double seconds,
                  int64_t peak_bytes) {
  constexpr int kVersion = 1;
  Json line = {{"step", state.step}};
  add_totals(line, "", result.totals);
  line.update({{"grad_norm", result.gradient_norm},
               {"lr", lr},
               {"tokens", static_cast<int64_t>(result.totals.tokens)},
               {"supervised_tokens", static_cast<int64_t>(result.totals.supervised)},
               {"total_tokens", state.tokens},
               {"tokens_per_s", result.totals.tokens / seconds},
               {"peak_gib", in_gib(peak_bytes)},
               {"version", kVersion}});
  if (result.experts) {
    line["balance_loss"] = result.experts->balance_loss;
    line["expert_load"] = result.experts->shares;
  }
  if (!result.applied) line["skipped"] = true;
  return line;
}

void TrainingProgress::show(const Json& line) {
  const int64_t step = line["step"];
  const auto number = [&](const char* key) { return line[key].get<double>(); };
  if (line.contains("skipped"))
    note("warning: step {} is skipped: its loss or gradient is not finite", step);
  std::string text = fmt::format("step {}/{}  loss {:.4f}", step, last_, number("loss"));
  if (line.contains("margin"))
    text += fmt::format("  margin {:.3f}  accuracy {:.2f}", number("margin"), number("accuracy"));
  text += fmt::format("  {} tokens/s  {:.1f} GiB", format_count(number("tokens_per_s")),
                      number("peak_gib"));
  if (step == first_) {
    since_first_ = {};
  } else if (step < last_) {
    text += fmt::format("  {} left",
                        format_duration(since_first_.seconds() / (step - first_) * (last_ - step)));
  }
  progress_.update(text, step == first_ || step == last_);
}

}  // namespace weft
