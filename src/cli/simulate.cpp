#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/planning_options.h"
#include "core/error.h"
#include "core/units.h"
#include "model/layout_check.h"
#include "session/memory_fit.h"
#include "session/rollout_time.h"
#include "session/teacher.h"

namespace weft::cli {
namespace {

// "compute 81%, bubble 19%"
std::string list_parts(const Json& parts, double scale, std::string_view unit) {
  std::string text;
  for (const auto& [name, value] : parts.items()) {
    text += fmt::format("{}{} {:.1f}{}", text.empty() ? "" : ", ", name,
                        scale * value.get<double>(), unit);
  }
  return text;
}

class Simulate : public PlanningCommand {
 public:
  void declare(Options& options) override {
    declare_planning(options);
    options.take(job_options(config_), {"Steps", "Memory", "Method", "Rollouts"});
    config_.generation.max_tokens = GenerationOptions::kTokensToScore;
    options.section("Rollouts");
    options.add("--prompt-tokens", &prompt_tokens_, "In each prompt").within(1, 1 << 24);
    options.take(job_options(config_), {"--max-tokens", "--on-policy"});
    options["--max-tokens"].within(1, 1 << 24).help = "In each completion";
  }

  int run() override {
    const Machine whole = open_machine();
    const std::string& layout = config_.layout.text;
    const int devices = static_cast<int>(devices_.value_or(Layout::parse(layout, 1).ranks()));
    const Machine machine = whole.for_job(devices);
    Setup setup{settings_for(machine), Layout::parse(layout, devices)};
    if (setup.layout.ranks() != devices) {
      refuse("--layout {} takes {} devices, and --devices is {}. Change one of them.", layout,
             setup.layout.ranks(), devices);
    }
    if (machine.software.even_stages && setup.layout.pp > 1) setup.layout.even = 1;
    check_layout(setup.settings.model, setup.layout, setup.settings.accum, devices);

    check_teacher_layout(setup.settings, setup.layout);
    require_options_for(*setup.settings.objective, config_);
    if (SilentCommunicator world(0, devices);
        config_.device.memory_limit && !samples_completions(config_))
      fit_to_memory(setup.settings, config_.step, Groups(world, setup.layout),
                    machine.device.info());

    const auto [plan, rollout_s] =
        samples_completions(config_) ? predict_rollout_step(config_, setup, prompt_tokens_, machine)
                                     : RolloutPrediction{predict(setup, machine)};
    Json result = plan_json(plan, machine, budget_);
    result["command"] = command_for(plan.setup, machine);
    if (rollout_s > 0) result["rollout_s"] = rollout_s;
    write_files(Json::array({result}), plan, machine);
    const double seconds = plan.time.seconds();
    std::string total = total_of(result);
    if (!total.empty()) total.insert(0, "\n");
    if (plan.memory.host > 0)
      total += fmt::format("\nhost:   {:.1f} GiB", in_gib(plan.memory.host));
    if (rollout_s > 0) total += fmt::format("\nrollouts: {:.4g} s of each step", rollout_s);
    if (config_.device.memory_limit) total += "\n" + result["command"].get<std::string>();
    print(
        result,
        fmt::format("{:.4g} s a step, {} tokens/s, {:.1f}% of the peak of {} × {}\n"
                    "range:  {}\ntime:   {}\nmemory: {:.1f} GiB, which {} {:.1f}: {}{}",
                    seconds, format_count(result["tokens_per_s"]),
                    100 * result["utilization"].get<double>(), devices, machine.device.name,
                    describe_range(result), list_parts(result["time_s"], 100 / seconds, "%"),
                    in_gib(plan.memory.total()), result["fits"] ? "fits in" : "does not fit in",
                    machine.device.memory / kGiB, list_parts(result["memory_gib"], 1, ""), total));
    return 0;
  }

 private:
  int64_t prompt_tokens_ = 128;
};

class SimulateTransfer : public Command {
 public:
  void declare(Options& options) override {
    options.add("--machine", &machine_, "A preset, or a file from weft probe or FlexFlow")
        .required();
    options.add("--from", &from_, "gpu:N or mem:SOCKET, numbered across the machine").required();
    options.add("--to", &to_, "The same form as --from").required();
    options.add("--bytes", &bytes_, "The message's size, such as 1048576 or 1e9")
        .within(0, 1e18)
        .required();
  }

  int run() override {
    const Machine machine = load_machine(machine_);
    const double seconds = machine.transfer_seconds(parse_location(from_, machine),
                                                    parse_location(to_, machine), bytes_);
    print({{"seconds", seconds}}, fmt::format("{:.5f} ms", 1e3 * seconds));
    return 0;
  }

 private:
  std::string machine_, from_, to_;
  double bytes_ = 0;
};

}  // namespace

std::unique_ptr<Command> simulate_command() { return std::make_unique<Simulate>(); }
std::unique_ptr<Command> simulate_transfer_command() {
  return std::make_unique<SimulateTransfer>();
}

}  // namespace weft::cli
