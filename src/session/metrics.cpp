#include "session/metrics.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "core/median.h"
#include "session/job_options.h"

namespace weft {

Json run_settings(const JobConfig& config, const RunPlan& plan, const ModelFiles& model,
                  const Worker& worker) {
  constexpr int kVersion = 1;
  const TrainerSettings& t = plan.trainer;
  const Json settled = {{"model", model.name},
                        {"seed", config.data.seed},
                        {"objective", t.objective->name},
                        {"steps", plan.rate.steps},
                        {"batch", t.batch},
                        {"seq", plan.data->row_length()},
                        {"accum", t.accum},
                        {"layout", worker.groups().place.layout.text()},
                        {"lora", t.lora.rank},
                        {"lora_alpha", t.lora.alpha},
                        {"lora_dropout", t.lora.dropout},
                        {"dora", t.lora.dora},
                        {"lr", plan.rate.peak},
                        {"warmup", plan.rate.warmup},
                        {"device", worker.device().description},
                        {"precision", name_of(t.dtype)}};
  Json settings = {{"version", kVersion}};
  const Json given = recorded_options(config, *t.objective);
  for (const auto& [key, value] : given.items()) settings[key] = settled.value(key, value);
  for (const char* key : {"lora_alpha", "lora_dropout", "dora"}) {
    if (t.lora.rank == 0) settings.erase(key);
  }
  const DataKind kind = plan.data->kind();
  if (kind != DataKind::kPairs && kind != DataKind::kLabelled) settings.erase("dpo_beta");
  if (t.objective->has_temperature)
    settings["temperature"] = config.generation.temperature.value_or(1);
  if (plan.rollouts) {
    settings.update({{"prompts", plan.rollouts->step.prompts},
                     {"generations", plan.rollouts->step.generations},
                     {"max_tokens", config.generation.max_tokens}});
  }
  if (config.scoring.metrics.empty()) settings.erase("metric");
  return settings;
}

void add_totals(Json& line, const std::string& prefix, const Totals& totals) {
  line[prefix + "loss"] = totals.mean_loss();
  for (const auto& [name, sum] : totals.metrics) line[prefix + name] = sum / totals.items;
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

void note_predictions(const RunPlan& plan, const std::vector<double>& step_seconds,
                      int64_t used_bytes) {
  if (step_seconds.empty()) return;
  if (plan.predicted_step_s)
    note("a step: {:.4g} s predicted, {:.4g} s measured", *plan.predicted_step_s,
         median(step_seconds));
  note("peak memory: {} predicted, {} measured", format_bytes(plan.memory.total()),
       format_bytes(used_bytes));
}

void TrainingProgress::show(const Json& line) {
  const int64_t step = line["step"];
  const auto number = [&](const char* key) { return line[key].get<double>(); };
  if (line.contains("skipped"))
    note("warning: step {} is skipped: its loss or gradient is not finite", step);
  const char* first = line.contains("reward") ? "reward" : "loss";
  std::string text = fmt::format("step {}/{}  {} {:.4f}", step, last_, first, number(first));
  if (line.contains("completion_tokens"))
    text += fmt::format("  length {:.0f}", number("completion_tokens"));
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
