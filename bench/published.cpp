// The simulator beside published training runs.
//
//   published RUNS.csv          the error for each source, and how well layouts are ranked
//   published RUNS.csv --rows   each run too
//   published RUNS.csv --fit    first fits the stacks' constants, and prints them
//
// docs/planning.md has the columns and the method.

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "cluster/planner.h"
#include "core/error.h"
#include "core/parallel.h"
#include "formats/records.h"
#include "model/layout_check.h"

namespace weft {
namespace {

const std::map<std::string, double Software::*> kConstants = {
    {"dispatch", &Software::dispatch},
    {"message_dispatch", &Software::message_dispatch},
    {"backward_dispatch", &Software::backward_dispatch},
    {"per_pass", &Software::per_pass},
    {"products", &Software::matmuls},
    {"fp8_products", &Software::fp8_matmuls},
    {"attention", &Software::attention},
    {"streaming", &Software::memory_bound},
    {"blocking", &Software::blocking}};

// The constants that are fitted for each stack. A stack's fit also uses the runs of the stacks that
// are based on it.
const std::map<std::string, std::vector<std::string>> kFitted = {
    {"megatron-2021",
     {"dispatch", "message_dispatch", "backward_dispatch", "per_pass", "products", "attention",
      "streaming", "blocking"}},
    {"megatron-core", {"streaming", "blocking"}},
    {"llm-foundry", {"products", "fp8_products", "attention", "streaming"}},
    {"torchtitan", {"products", "fp8_products", "attention"}},
    {"torchtitan-async-tp", {"blocking"}},
    {"torchtitan-eager", {"streaming"}}};

class Row {
 public:
  explicit Row(Json cells) : cells_(std::move(cells)) {}

  std::string text(const char* key) const {
    const Json cell = cells_.value(key, Json());
    return cell.is_string() ? cell.get<std::string>() : cell.is_null() ? "" : cell.dump();
  }
  double number(const char* key, double unknown = 0) const {
    return text(key).empty() ? unknown : std::stod(text(key));
  }
  int whole(const char* key, int unknown = 0) const {
    return static_cast<int>(number(key, unknown));
  }
  bool says(const char* key, std::string_view part) const {
    return text(key).find(part) != std::string::npos;
  }

 private:
  Json cells_;
};

std::string stack_of(const Row& row) {
  if (row.says("source", "vtrain") || row.says("source", "megatron_sc21")) return "megatron-2021";
  if (row.says("source", "foundry")) return "llm-foundry";
  if (!row.says("source", "torchtitan") && !row.says("dp_sharding", "fsdp")) return "megatron-core";
  return row.says("notes", "asyncTP") ? "torchtitan-async-tp"
         : row.says("notes", "eager") ? "torchtitan-eager"
                                      : "torchtitan";
}

Machine machine_of(const Row& row) {
  Machine machine = load_machine(row.says("gpu_type", "A100") ? "dgx-a100" : "dgx-h100");
  if (row.says("gpu_type", "40GB")) machine.device = load_device("a100-40gb");
  if (row.says("gpu_type", "H200")) machine.device = load_device("h200");
  if (row.says("gpu_type", "HBM2e")) machine.device = load_device("h100-hbm2e");
  if (row.says("network", "800G/node")) machine.nic.count = 4;
  return machine.for_job(row.whole("gpus"));
}

ModelConfig model_of(const Row& row) {
  const bool gpt = row.text("arch") == "gpt";
  Json config = {{"model_type", gpt ? "gpt2" : "llama"}, {"vocab_size", row.whole("vocab")}};
  config[gpt ? "n_layer" : "num_hidden_layers"] = row.whole("layers");
  config[gpt ? "n_embd" : "hidden_size"] = row.whole("hidden");
  config[gpt ? "n_inner" : "intermediate_size"] = row.whole("ffn");
  config[gpt ? "n_head" : "num_attention_heads"] = row.whole("heads");
  config[gpt ? "n_positions" : "max_position_embeddings"] = row.whole("seq");
  config["num_key_value_heads"] = row.whole("kv_heads");
  return read_config(Settings(config, row.text("model")));
}

// A size that wasn't published is taken to be the one that we find fastest, up to 4.
std::vector<Setup> setups_of(const Row& row, const Software& software) {
  const std::map<std::string, int> zero = {{"zero1", 1}, {"zero2", 2}, {"fsdp", 3}};
  Setup setup{{.model = model_of(row),
               .dtype = row.text("precision") == "fp8" ? DType::kE4M3 : DType::kBF16,
               .row_tokens = row.whole("seq")},
              {.dp = row.whole("dp"),
               .tp = row.whole("tp"),
               .pp = row.whole("pp"),
               .even = software.even_stages ? 1 : 0}};
  auto& [settings, layout] = setup;
  layout.zero = zero.contains(row.text("dp_sharding")) ? zero.at(row.text("dp_sharding")) : 0;
  layout.sp =
      row.whole("seq_parallel", software.attention_kernels == AttentionKernels::kUnfused ? 0 : 1);
  settings.recompute = row.text("recompute") == "full"        ? Recompute::kFull
                       : row.text("recompute") == "selective" ? Recompute::kSelective
                                                              : Recompute::kNone;
  const int rows = row.whole("global_batch") / layout.dp;
  std::vector<Setup> result;
  for (settings.batch = row.whole("micro_batch", 1); settings.batch <= row.whole("micro_batch", 4);
       ++settings.batch) {
    settings.accum = rows / settings.batch;
    for (layout.vpp = row.whole("interleave", 1); layout.vpp <= row.whole("interleave", 4);
         ++layout.vpp) {
      if (rows % settings.batch == 0 &&
          layout_problem(settings.model, layout, settings.accum).empty())
        result.push_back(setup);
    }
  }
  return result;
}

struct Run {
  Row row;
  std::string stack;
  Software software;
  Machine machine;
  std::vector<Simulation> simulations;  // None where weft can't express the run.
  bool calibrates = false;
  double measured = 0, predicted = 0;

  double error() const { return predicted / measured - 1; }
};

// Factors on the constants of each run's own stack.
using Factors = std::map<std::string, double>;

Software scaled(Software software, const Factors& factors) {
  for (const auto& [key, factor] : factors) software.*kConstants.at(key) *= factor;
  return software;
}

void predict_all(const std::vector<Run*>& runs, const Factors& factors) {
  parallel_for(std::ssize(runs), 1, [&](int64_t i, int64_t) {
    Run& run = *runs[i];
    run.machine.software = scaled(run.software, factors);
    run.predicted = HUGE_VAL;
    for (const Simulation& simulation : run.simulations) {
      run.predicted = std::min(run.predicted, simulation.time(run.machine).seconds());
    }
  });
}

// Each source weighs the same.
double misfit(const std::vector<Run*>& runs, const Factors& factors) {
  // It would exceed the A100's peak.
  if (scaled(runs[0]->software, factors).matmuls < 0.9) return HUGE_VAL;
  predict_all(runs, factors);
  std::map<std::string, std::pair<double, int>> sources;
  for (const Run* run : runs) {
    auto& [sum, count] = sources[run->row.text("source")];
    sum += std::hypot(run->error(), 0.02);  // Rounded near 0, so that the search doesn't stall.
    ++count;
  }
  double total = 0;
  for (const auto& [name, source] : sources) total += source.first / source.second;
  return total;
}

// A seeded random search: it scales some of the constants at once, by less and less.
Factors fit(const std::vector<Run*>& runs, const std::vector<std::string>& keys) {
  Factors best;
  for (const std::string& key : keys) best[key] = 1;
  double least = misfit(runs, best);
  const size_t tries = 12 * keys.size() * keys.size() + 100;
  for (size_t i = 0; i < tries; ++i) {
    const double spread = 0.4 * std::pow(0.05, static_cast<double>(i) / static_cast<double>(tries));
    const RandomKey random = RandomKey().with(i);
    Factors other = best;
    for (int k = 0; k < 3; ++k)
      other[keys[random.with(1).bits(k) % keys.size()]] *= std::exp(spread * random.normal(k));
    if (const double now = misfit(runs, other); now < least) {
      least = now;
      best = other;
    }
  }
  return best;
}

// Every second run of a source is used for calibration, or every eighth where it has very many.
std::vector<Run> read_runs(const Path& path) {
  const Records records =
      table_records(as_text(Input::from_file(path)), ',', [](const auto&) { return true; });
  std::vector<Run> runs;
  std::map<std::string, int> counts, seen;
  while (const std::optional<Record> record = records()) {
    const Row row(record->parse());
    runs.push_back({row, stack_of(row)});
    ++counts[row.text("source")];
  }
  parallel_for(std::ssize(runs), 1, [&](int64_t i, int64_t) {
    Run& run = runs[i];
    run.machine = machine_of(run.row);
    const Software software = run.software = load_software(run.stack);
    run.measured = run.row.number("iter_time_s", run.row.number("iter_time_derived_s"));
    if (run.row.whole("cp", 1) > 1) return;
    for (const Setup& setup : setups_of(run.row, software))
      run.simulations.emplace_back(setup, software);
  });
  for (Run& run : runs) {
    const std::string source = run.row.text("source");
    if (!run.simulations.empty())
      run.calibrates = seen[source + run.stack]++ % (counts[source] > 500 ? 8 : 2) == 0;
  }
  return runs;
}

void print_errors(const std::vector<Run>& runs) {
  std::map<std::string, std::array<std::vector<double>, 3>>
      sources;  // Held out, calibrating, left out.
  for (const Run& run : runs) {
    sources[run.row.text("source")][run.simulations.empty() ? 2
                                    : run.calibrates        ? 1
                                                            : 0]
        .push_back(std::abs(run.error()));
  }
  const auto mean = [](const std::vector<double>& errors) {
    double sum = 0;
    for (const double error : errors) sum += error;
    return 100 * sum / static_cast<double>(errors.size());
  };
  fmt::print("{:<24}{:>10}{:>12}{:>13}{:>12}{:>15}\n", "source", "held out", "mean error",
             "calibrating", "mean error", "not simulated");
  for (const auto& [name, errors] : sources) {
    fmt::print("{:<24}{:>10}{:>11.1f}%{:>13}{:>11.1f}%{:>15}\n", name, errors[0].size(),
               mean(errors[0]), errors[1].size(), mean(errors[1]), errors[2].size());
  }
}

// The range that plans give. Each source weighs the same.
void print_spread(const std::vector<Run>& runs) {
  std::map<std::string, std::vector<double>> sources;
  for (const Run& run : runs) {
    if (!run.simulations.empty() && !run.calibrates)
      sources[run.row.text("source")].push_back(run.measured / run.predicted);
  }
  std::vector<std::pair<double, double>> weighted;
  for (const auto& [name, ratios] : sources) {
    for (const double ratio : ratios)
      weighted.emplace_back(ratio, 1.0 / static_cast<double>(ratios.size() * sources.size()));
  }
  std::ranges::sort(weighted);
  double below = 0, least = 0, most = 0;
  for (const auto& [ratio, weight] : weighted) {
    if (below <= 0.05) least = ratio;
    if (below <= 0.95) most = ratio;
    below += weight;
  }
  fmt::print("9 in 10 held-out runs took {:.2f} to {:.2f} times the prediction\n", least, most);
}

// A job is a model, a number of devices and a global batch, measured under five layouts or more.
void print_rankings(const std::vector<Run>& runs) {
  std::map<std::string, std::vector<const Run*>> jobs;
  for (const Run& run : runs) {
    std::string job;
    for (const char* key :
         {"source", "layers", "hidden", "seq", "gpus", "gpu_type", "precision", "global_batch"})
      job += run.row.text(key) + " ";
    if (!run.simulations.empty()) jobs[job].push_back(&run);
  }
  std::map<std::string, std::vector<double>> losses;
  for (const auto& [job, layouts] : jobs) {
    if (layouts.size() < 5) continue;
    const Run* ours = *std::ranges::min_element(layouts, {}, &Run::predicted);
    const Run* fastest = *std::ranges::min_element(layouts, {}, &Run::measured);
    losses[ours->row.text("source")].push_back(ours->measured / fastest->measured - 1);
  }
  for (const auto& [source, all] : losses) {
    fmt::print(
        "{}: in {} of {} jobs our first layout is within 5% of the fastest; the worst is {:.1f}% "
        "slower\n",
        source, std::ranges::count_if(all, [](double loss) { return loss <= 0.05; }), all.size(),
        100 * std::ranges::max(all));
  }
}

void compare(const Path& path, const std::vector<std::string_view>& flags) {
  std::vector<Run> runs = read_runs(path);
  for (const auto& [stack, constants] : kFitted) {
    std::vector<Run*> own, calibrating;
    for (Run& run : runs) {
      if (!run.stack.starts_with(stack)) continue;
      own.push_back(&run);
      if (run.calibrates) calibrating.push_back(&run);
    }
    if (std::ranges::count(flags, "--fit") > 0 && !calibrating.empty()) {
      const Factors factors = fit(calibrating, constants);
      for (Run* run : own) run->software = scaled(run->software, factors);
      for (const std::string& key : constants)
        fmt::print("{}: {} = {:.3g}\n", stack, key, own[0]->software.*kConstants.at(key));
    }
    predict_all(own, {});
  }
  for (const Run& run : runs) {
    if (std::ranges::count(flags, "--rows") == 0 || run.simulations.empty()) continue;
    for (const char* key : {"source", "gpu_type", "precision", "layers", "hidden", "seq", "dp",
                            "tp", "pp", "micro_batch", "global_batch", "recompute"}) {
      fmt::print("{},", run.row.text(key));
    }
    fmt::print("{:.4f},{:.4f},{:+.1f}\n", run.measured, run.predicted, 100 * run.error());
  }
  print_errors(runs);
  print_spread(runs);
  print_rankings(runs);
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) {
  try {
    if (argc < 2) weft::refuse("usage: published RUNS.csv [--rows] [--fit]");
    weft::compare(argv[1], {argv + 2, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "published: {}\n", error.what());
    return 1;
  }
}
