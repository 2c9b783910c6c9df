#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "comm/benchmark.h"
#include "comm/rendezvous.h"
#include "comm/stragglers.h"
#include "core/error.h"
#include "core/log.h"
#include "session/worker.h"
#include "train/agreement.h"

namespace weft::cli {
namespace {

// "8", "64K", "128M" or "1G".
int64_t parse_size(std::string_view option, const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  const size_t unit = std::string_view("KMG").find(static_cast<char>(std::toupper(*end)));
  if (unit != std::string_view::npos) {
    bytes *= 1 << (10 * (unit + 1));
    ++end;
  }
  if (*end != '\0' || !std::isfinite(bytes) || bytes < 1 || bytes > 1024 * kGiB) {
    refuse("{} {}: give a size from 1 to 1024G, such as 8, 64K or 128M.", option, text);
  }
  return static_cast<int64_t>(bytes);
}

// The flags and the columns are those of nccl-tests.
class BenchCollectives : public RankedCommand {
 public:
  void declare(Options& options) override {
    options.choice("--collective", &trial_.collective,
                   {{"all_reduce", Collective::kAllReduce},
                    {"all_gather", Collective::kAllGather},
                    {"reduce_scatter", Collective::kReduceScatter},
                    {"alltoall", Collective::kAllToAll},
                    {"sendrecv", Collective::kSendReceive}},
                   "What to time");
    options.add("-b,--minbytes", &least_, "The first size");
    options.add("-e,--maxbytes", &most_, "The last size");
    options.add("-i,--stepbytes", &increment_, "Added to each size for the next");
    options.add("-f,--stepfactor", &factor_, "Or the factor from each size to the next")
        .within(1, 1024);
    options.add("-n,--iters", &trial_.iterations, "Timed repetitions").within(1);
    options.add("-w,--warmup_iters", &trial_.warmup, "Untimed repetitions that come first")
        .within(0);
    options.add("-c,--check", &trial_.checks, "Repetitions whose values are checked").within(0);
    options.choice("-d,--datatype", &trial_.dtype,
                   {{"float", DType::kF32}, {"bfloat16", DType::kBF16}}, "The values' type");
    options.choice("-o,--op", &sums_, {{"sum", true}}, "The reduction; training needs only sums");
    options.add("-g,--ngpus", &gpus_, "GPUs of each rank; --ranks uses more").within(1, 1);
    options.add("--find-slow", &finds_slow_,
                "Also time each rank and pairs of ranks, and fail if any is much slower");
    options.take(job_options(config_), {"Device", "Ranks"});
  }

  void run_rank(Rendezvous* rendezvous) override {
    const int64_t least = parse_size("--minbytes", least_);
    const int64_t most = parse_size("--maxbytes", most_);
    const int64_t increment = parse_size("--stepbytes", increment_);
    if (least > most) refuse("--minbytes {} is more than --maxbytes {}.", least_, most_);
    if (rendezvous == nullptr) refuse("a collective needs two ranks or more. Add --ranks 2.");
    const std::unique_ptr<Backend> backend = open_backend(config_, rendezvous);
    const std::unique_ptr<Communicator> world = rendezvous->connect(*backend);
    require_agreement(
        *world, {{"its options",
                  fmt::format("{} {} {} {} {} {} {} {} {} {}", finds_slow_, least, most, increment,
                              factor_, static_cast<int>(trial_.collective), name_of(trial_.dtype),
                              trial_.iterations, trial_.warmup, trial_.checks)}});
    shows_table_ = world->rank() == 0 && !json;

    show(fmt::format("# {} ranks on {}\n#{:>76}{:>33}\n", world->size(),
                     backend->info().description, "out-of-place", "in-place"));
    show(fmt::format("#{:>11}{:>14}{:>10}{:>8}{:>8}{pair}{pair}\n", "size", "count", "type",
                     "redop", "root",
                     fmt::arg("pair", columns("time", "algbw", "busbw", "#wrong"))));
    show(fmt::format("#{:>11}{:>14}{:>26}{pair}{pair}\n", "(B)", "(elements)", "",
                     fmt::arg("pair", columns("(us)", "(GB/s)", "(GB/s)", ""))));
    for (trial_.bytes = least; trial_.bytes <= most;
         trial_.bytes = factor_ > 1 ? trial_.bytes * factor_ : trial_.bytes + increment) {
      add_row(time_collective(trial_, *world, *backend));
    }
    show(fmt::format("# Out of bounds values : {} {}\n# Avg bus bandwidth    : {:.4g}\n", wrong_,
                     wrong_ == 0 ? "OK" : "FAILED", bus_total_ / timings_));
    Json result = {{"rows", rows_}, {"wrong", wrong_}, {"avg_busbw", bus_total_ / timings_}};
    std::vector<std::string> slow;
    if (finds_slow_) {
      const ClusterSpeeds speeds = measure_speeds(*world, *backend, rendezvous->hosts(), most);
      result["slow"] = slow = find_stragglers(speeds);
      for (const std::string& line : slow) show("# " + printable(line) + "\n");
      if (slow.empty())
        show(fmt::format("# None of {} ranks and {} links is slow.\n", world->size(),
                         speeds.pairs.size()));
    }
    if (json && world->rank() == 0) print(result, "");
    any_rank(*world, false);  // So that all is printed before any rank fails.
    if (!slow.empty()) fail("{}{}", slow[0], slow.size() > 1 ? " The output has more." : "");
    if (wrong_ > 0) fail("{} values came out wrong.", wrong_);
  }

 private:
  static std::string columns(std::string_view time, std::string_view algorithm,
                             std::string_view bus, std::string_view wrong) {
    return fmt::format(" {:>9} {:>7} {:>7} {:>6}", time, algorithm, bus, wrong);
  }

  void show(std::string_view text) const {
    if (shows_table_) write_output(text);
  }

  void add_row(const CollectiveResult& result) {
    Json row = {{"size", result.bytes}, {"count", result.count}};
    std::string text = fmt::format("{:>12}{:>14}{:>10}{:>8}{:>8}", result.bytes, result.count,
                                   trial_.dtype == DType::kF32 ? "float" : "bfloat16",
                                   is_sum(trial_.collective) ? "sum" : "none", -1);
    for (const auto& [name, timing] :
         {std::pair("out_of_place", result.out_of_place), std::pair("in_place", result.in_place)}) {
      if (!timing) {
        text += columns("N/A", "N/A", "N/A", "N/A");
        continue;
      }
      const double algorithm = result.bytes / timing->seconds / 1e9;
      const double bus = algorithm * result.bus_factor;
      row[name] = {{"time_us", 1e6 * timing->seconds}, {"algbw", algorithm}, {"busbw", bus}};
      if (trial_.checks > 0) row[name]["wrong"] = timing->wrong;
      text += columns(fmt::format("{:.1f}", 1e6 * timing->seconds),
                      fmt::format("{:.2f}", algorithm), fmt::format("{:.2f}", bus),
                      trial_.checks > 0 ? std::to_string(timing->wrong) : "N/A");
      wrong_ += timing->wrong;
      bus_total_ += bus;
      ++timings_;
    }
    rows_.push_back(row);
    show(text + "\n");
  }

  CollectiveTrial trial_;
  std::string least_ = "32M", most_ = "32M", increment_ = "1M";
  int64_t factor_ = 1, gpus_ = 1;
  bool sums_ = true, shows_table_ = false, finds_slow_ = false;
  Json rows_ = Json::array();
  int64_t wrong_ = 0, timings_ = 0;
  double bus_total_ = 0;
};

}  // namespace

std::unique_ptr<Command> bench_collectives_command() {
  return std::make_unique<BenchCollectives>();
}

}  // namespace weft::cli
