#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "backends/trace/ceilings.h"
#include "backends/trace/trace.h"
#include "backends/trace/wrapper.h"
#include "core/json.h"
#include "core/log.h"
#include "formats/timeline.h"
#include "ops/traffic.h"

namespace weft::trace {
namespace {

struct Cost {
  int64_t calls = 0;
  double seconds = 0, flops = 0, bytes = 0;
};
using Costs = std::map<std::string_view, Cost>;

// Matmuls in fp8 have a row of their own, because they have a ceiling of their own.
constexpr std::string_view kFp8Matmuls = "matmul_fp8";

const ops::Matmul* matmul_of(const ops::Op& op) {
  const auto* fused = std::get_if<ops::FusedMatmul>(&op);
  return fused != nullptr ? &fused->matmul : std::get_if<ops::Matmul>(&op);
}

class Profile : public Wrapper {
 public:
  Profile(std::unique_ptr<Backend> inner, const Path& timeline, Path summary)
      : Wrapper(std::move(inner)), summary_(std::move(summary)) {
    if (!timeline.empty()) timeline_.emplace(timeline);
    // Now, because just after a run has freed its memory a GPU measures a seventh less.
    bytes_per_s_ = measure_bytes_per_s(Wrapper::inner());
    Wrapper::inner().forget_peak();
    last_ = Wrapper::mark();
  }
  ~Profile() override {
    if (std::uncaught_exceptions() > 0) return;
    try {
      collect_times();
      summarize();
      if (timeline_) timeline_->commit();
    } catch (const std::exception& error) {
      note("weft: the profile is incomplete: {}", error.what());
    }
  }

  void enter(std::string_view name) override {
    Wrapper::enter(name);
    if (timeline_) points_.push_back({mark(), Span{std::string(name)}});
  }
  void leave() override {
    if (timeline_ && std::uncaught_exceptions() == 0) points_.push_back({mark()});
    Wrapper::leave();
  }

 private:
  struct Span {
    std::string name, detail;
    Cost* cost = nullptr;  // Null for a scope.
    double start = 0;
  };
  struct Point {
    std::unique_ptr<Mark> mark;
    std::optional<Span> opens;  // Otherwise it closes the innermost span.
  };

  void observe(const ops::Op& op, const ops::Signature& signature) override {
    std::string_view row = signature.name;
    if (const ops::Matmul* matmul = matmul_of(op)) {
      dtype_ = storage_type(matmul->a.dtype);
      if (is_fp8(matmul->a.dtype)) row = kFp8Matmuls;
    }
    if (first_step_ == 0) first_step_ = step();
    Cost& cost = phases_[step() == 0 ? 0 : step() == first_step_ ? 1 : 2][row];
    ++cost.calls;
    cost.flops += signature.flops;
    cost.bytes += static_cast<double>(ops::traffic_of(op, signature));
    Span span{std::string(signature.name), timeline_ ? describe_arguments(signature) : "", &cost};
    points_.push_back({mark(), std::move(span)});
    inner().execute(op);
    points_.push_back({mark()});
    if (points_.size() >= 8192) collect_times();
  }

  // Waits for the device, and reads the marks.
  void collect_times() {
    for (Point& point : points_) {
      now_ += point.mark->seconds_since(*last_);
      last_ = std::move(point.mark);
      if (point.opens) {
        open_.emplace_back(std::move(*point.opens)).start = now_;
        continue;
      }
      const Span& span = open_.back();
      if (span.cost != nullptr) span.cost->seconds += now_ - span.start;
      if (timeline_)
        timeline_->add({info().name, "queue", span.name, span.start, now_, span.detail});
      open_.pop_back();
    }
    points_.clear();
  }

  void summarize() {
    constexpr const char* kPhases[] = {"the whole run", "the first step",
                                       "the steps after the first"};
    const int phase = !phases_[2].empty() ? 2 : !phases_[1].empty() ? 1 : 0;
    std::vector<std::pair<std::string_view, Cost>> rows(phases_[phase].begin(),
                                                        phases_[phase].end());
    std::ranges::sort(rows, std::greater(), [](const auto& row) { return row.second.seconds; });
    double total = 0;
    for (const auto& [name, cost] : rows) total += cost.seconds;
    const double flops_per_s = measure_flops_per_s(inner(), dtype_);
    note("profile of {}: {:.1f} ms on {}, whose ceilings are {:.0f} GFLOP/s in {} and {:.0f} GB/s",
         kPhases[phase], 1e3 * total, info().name, flops_per_s / 1e9, name_of(dtype_),
         bytes_per_s_ / 1e9);
    note("{:<26}{:>8}{:>11}{:>8}{:>11}{:>9}{:>12}", "operation", "calls", "ms", "share", "GFLOP/s",
         "GB/s", "of ceiling");
    Json operations = Json::array();
    for (const auto& [name, cost] : rows) {
      operations.push_back({{"name", name},
                            {"calls", cost.calls},
                            {"seconds", cost.seconds},
                            {"flops", cost.flops},
                            {"bytes", cost.bytes}});
      double peak = flops_per_s;
      if (name == kFp8Matmuls)
        operations.back()["flops_per_s"] = peak = measure_flops_per_s(inner(), DType::kE4M3);
      const double least = std::max(cost.flops / peak, cost.bytes / bytes_per_s_);
      note("{:<26}{:>8}{:>11.2f}{:>7.1f}%{:>11.1f}{:>9.1f}{:>11.0f}%", name, cost.calls,
           1e3 * cost.seconds, 100 * cost.seconds / total, cost.flops / cost.seconds / 1e9,
           cost.bytes / cost.seconds / 1e9, 100 * least / cost.seconds);
    }
    if (summary_.empty()) return;
    write_json(summary_, {{"version", 1},
                          {"device", info().description},
                          {"precision", name_of(dtype_)},
                          {"phase", kPhases[phase]},
                          {"flops_per_s", flops_per_s},
                          {"bytes_per_s", bytes_per_s_},
                          {"operations", operations}});
  }

  // Outside the steps; the first step, which compiles kernels and touches memory; and the rest.
  std::array<Costs, 3> phases_;
  int64_t first_step_ = 0;
  DType dtype_ = DType::kF32;
  double bytes_per_s_ = 0;
  Path summary_;
  std::optional<TimelineFile> timeline_;
  std::vector<Point> points_;
  std::vector<Span> open_;
  std::unique_ptr<Mark> last_;
  double now_ = 0;  // At `last_`.
};

}  // namespace

std::unique_ptr<Backend> with_profile(std::unique_ptr<Backend> inner, const Path& timeline,
                                      const Path& summary) {
  return std::make_unique<Profile>(std::move(inner), timeline, summary);
}

}  // namespace weft::trace
