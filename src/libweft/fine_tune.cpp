#include "weft/fine_tune.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/parallel.h"
#include "core/stop_signals.h"
#include "core/terminal.h"
#include "session/config_file.h"
#include "session/job_options.h"
#include "session/session.h"

namespace weft {
namespace {

constexpr char kPlace[] = "fine_tune";

std::vector<Setting> named_settings(const FineTuneOptions& options) {
  std::vector<Setting> settings;
  const auto add = [&](std::string_view keyword, const auto& value) {
    const std::string text = fmt::format("{}", value);
    if (text.empty()) refuse("fine_tune: `{}` is empty.", keyword);
    settings.push_back({option_name(std::string(keyword)), {text}, kPlace});
  };
  add("model", options.model);
  for (const std::string& file : options.data) add("data", file);
  add("out", options.out);
  if (options.device) add("device", *options.device);
  if (options.lora) add("lora", *options.lora);
  if (options.lr) add("lr", *options.lr);
  if (options.epochs) add("epochs", *options.epochs);
  if (options.steps) add("steps", *options.steps);
  return settings;
}

// `words` holds --name=value, or --name and then its values. A flag needs none.
void add_flags(const std::vector<std::string>& words, const Options& table,
               std::vector<Setting>& settings) {
  const auto is_name = [](const std::string& word) { return word.starts_with("--"); };
  for (auto word = words.begin(); word != words.end();) {
    if (!is_name(*word)) refuse("fine_tune: {:?} in `more` belongs to no option.", *word);
    const size_t equals = word->find('=');
    Setting setting{word->substr(0, equals), {}, kPlace};
    if (equals != std::string::npos) setting.values.push_back(word->substr(equals + 1));
    while (++word != words.end() && !is_name(*word)) setting.values.push_back(*word);
    if (setting.values.empty()) {
      if (!table.row_for(setting).is_flag()) refuse("fine_tune: {} needs a value.", setting.name);
      setting.values.emplace_back("true");
    }
    settings.push_back(std::move(setting));
  }
}

JobConfig configure(const FineTuneOptions& options) {
  JobConfig config;
  GeneralOptions general;
  Options table("weft train");
  add_training_options(table, config);
  add_general_options(table, general);

  std::vector<Setting> given = named_settings(options);
  add_flags(options.more, table, given);
  set_options(table, given, general.config_file);
  if (config.ranks.count.value_or(1) != 1)
    refuse("fine_tune uses one device. For --ranks, run the weft program.");
  if (general.threads) set_thread_count(static_cast<int>(*general.threads));
  return config;
}

}  // namespace

FineTuneResult fine_tune(const FineTuneOptions& options) {
  Session session(configure(options), {standard_error_sink(), StopSignals::requested});
  const StopSignals signals;
  while (!session.done()) session.step();
  const Outcome outcome = session.finish();
  outcome.fail_if_stopped("a signal");

  const auto number = [&](const char* key) {
    const Json value = outcome.metrics.value(key, Json());
    return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
  };
  return {outcome.step, number("loss").value_or(NAN), number("eval_loss")};
}

}  // namespace weft
