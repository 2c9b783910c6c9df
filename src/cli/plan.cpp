#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/planning_options.h"
#include "core/error.h"
#include "core/units.h"

namespace weft::cli {
namespace {

class PlanLayouts : public PlanningCommand {
 public:
  void declare(Options& options) override {
    declare_planning(options);
    options.take(job_options(config_),
                 {"--global-batch", "--seq", "--mlp-tile", "--offload", "Method"});
    options["--global-batch"].required().help = "Rows in a step, on all devices together";
    options.add("--top", &count_, "How many plans to give").within(1, 100);
    options.add("--exhaustive", &exhaustive_, "Simulate every candidate; the plans are the same");
  }

  int run() override {
    if (samples_completions(config_))
      refuse("a job that generates has one layout, dp over all its devices. Use weft simulate.");
    const Machine whole = open_machine();
    const Search search{
        settings_for(whole),
        static_cast<int>(devices_.value_or(std::max(whole.nodes, 1) * int64_t{whole.devices})),
        static_cast<int>(*config_.layout.global_batch), static_cast<size_t>(count_), exhaustive_};
    const Machine machine = whole.for_job(search.devices);
    const std::vector<Plan> plans = require_plans(search, whole);

    Json list = Json::array();
    std::string text = fmt::format(
        "{} × {} on {}, {} rows of {} tokens a step\n\n   {:<34}{:>6}{:>6}  "
        "{:<10}{:>9}{:>10}{:>7}{:>7}\n",
        search.devices, machine.device.name, machine.name, search.rows, search.settings.row_tokens,
        "layout", "batch", "accum", "recompute", "step s", "tokens/s", "peak", "GiB");
    for (size_t i = 0; i < plans.size(); ++i) {
      const auto& [settings, layout] = plans[i].setup;
      Json& row = list.emplace_back(plan_json(plans[i], machine, budget_));
      const std::string reason = count_ == 1 ? "the fastest that fits" : why(plans, i);
      row["why"] = reason;
      row["command"] = command_for(plans[i].setup, machine);
      text += fmt::format("{:<3}{:<34}{:>6}{:>6}  {:<10}{:>9.4g}{:>10}{:>6.1f}%{:>7.1f}\n     {}\n",
                          i + 1, layout.text(), settings.batch, settings.accum,
                          name_of(settings.recompute), plans[i].time.seconds(),
                          format_count(row["tokens_per_s"]), 100 * row["utilization"].get<double>(),
                          in_gib(plans[i].memory.total()), reason);
    }
    write_files(list, plans[0], machine);
    text += fmt::format("\nThe first may take {}.", describe_range(list[0]));
    if (budget_.tokens > 0) text += fmt::format("\nWith the first, {}.", total_of(list[0]));
    text += !machine.device.kind().has_backend()
                ? fmt::format("\nWeft has no back end for {}, so it can't run these.",
                              machine.device.name)
                : fmt::format("\nTo run the first{}, add --data and --out to:\n  {}",
                              machine.nodes > 1
                                  ? fmt::format(" on {} nodes (see weft deploy)", machine.nodes)
                                  : "",
                              list[0]["command"].get<std::string>());
    print({{"plans", list}}, text);
    return 0;
  }

 private:
  int64_t count_ = 5;
  bool exhaustive_ = false;
};

}  // namespace

std::unique_ptr<Command> plan_command() { return std::make_unique<PlanLayouts>(); }

}  // namespace weft::cli
