#include "report/series.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "report/lines.h"
#include "session/metrics.h"

namespace weft::report {
namespace {

constexpr int kMetricsVersion = 1;
constexpr size_t kMostFields = 64;

// More digits would only make the page larger.
double shortened(double value) {
  return std::strtod(fmt::format("{:.6g}", value).c_str(), nullptr);
}

// Keeps the mean and the extremes of each stretch of values, so that thinning hides no spike.
class Series {
 public:
  void add(double step, double tokens, double value) {
    if (points_.empty() || value < least_) least_ = value, least_step_ = step;
    if (points_.empty() || value > most_) most_ = value, most_step_ = step;
    last_ = value;
    if (points_.size() == kMostPoints && points_.back().count == stride_) halve();
    if (points_.empty() || points_.back().count == stride_) points_.emplace_back();
    points_.back().merge({1, step, tokens, value, value, value});
  }

  Json json() const {
    Json points = Json::array();
    for (const Stretch& s : points_) {
      Json& point =
          points.emplace_back(Json{std::llround(s.step / s.count), std::round(s.tokens / s.count),
                                   shortened(s.sum / s.count)});
      if (s.count > 1) point.insert(point.end(), {shortened(s.low), shortened(s.high)});
    }
    return {{"last", last_},           {"least", least_},
            {"most", most_},           {"least_step", least_step_},
            {"most_step", most_step_}, {"points", points}};
  }

 private:
  struct Stretch {
    double count = 0, step = 0, tokens = 0, sum = 0;  // Sums.
    double low = HUGE_VAL, high = -HUGE_VAL;

    void merge(const Stretch& other) {
      *this = {count + other.count, step + other.step,        tokens + other.tokens,
               sum + other.sum,     std::min(low, other.low), std::max(high, other.high)};
    }
  };

  void halve() {
    for (size_t i = 0; i < kMostPoints / 2; ++i) {
      points_[i] = points_[2 * i];
      points_[i].merge(points_[2 * i + 1]);
    }
    points_.resize(kMostPoints / 2);
    stride_ *= 2;
  }

  std::vector<Stretch> points_;
  double stride_ = 1;
  double last_ = 0, least_ = 0, least_step_ = 0, most_ = 0, most_step_ = 0;
};

class Metrics {
 public:
  void add(const Json& line) {
    const auto number = [&](const char* key, double otherwise) {
      const auto found = line.find(key);
      return found != line.end() && found->is_number() ? found->get<double>() : otherwise;
    };
    const double step = number("step", -1);
    if (step < 0 || step > 0x1p53) refuse("it has no `step`, so it is not a line of metrics.");
    if (step <= step_) refuse("step {} follows step {}. Give each run a folder.", step, step_);
    if (number("version", kMetricsVersion) > kMetricsVersion)
      refuse("it is of version {}. Use a newer weft.", number("version", 0));
    for (const auto& [name, value] : line.items()) {
      if (value.is_number() && is_of_start(name))
        series_[name.substr(kStartPrefix.size())].add(step - 1, tokens_, value.get<double>());
    }
    step_ = step;
    tokens_ = number("total_tokens", tokens_ + number("tokens", 0));
    skipped_ += line.contains("skipped") || line.value("loss", Json(0)).is_null() ? 1 : 0;
    for (const auto& [name, value] : line.items()) {
      if (!value.is_number() || is_bookkeeping(name)) continue;
      series_[name].add(step, tokens_, value.get<double>());
      if (series_.size() > kMostFields) refuse("there are more than {} fields.", kMostFields);
    }
  }

  Json json() const {
    Json series = Json::object();
    for (const auto& [name, values] : series_) series[name] = values.json();
    return {{"steps", std::llround(std::max(step_, 0.0))},
            {"tokens", tokens_},
            {"skipped", skipped_},
            {"series", series}};
  }

 private:
  static bool is_of_start(std::string_view name) {
    return name.starts_with(kStartPrefix) && name.substr(kStartPrefix.size()).starts_with("eval_");
  }

  static bool is_bookkeeping(std::string_view name) {
    return name == "step" || name == "epoch" || name == "version" || is_of_start(name) ||
           (name.ends_with("tokens") && name != "completion_tokens");
  }

  std::map<std::string, Series> series_;
  double step_ = -1, tokens_ = 0;
  int64_t skipped_ = 0;
};

}  // namespace

Json read_metrics(const Path& path) {
  Metrics metrics;
  read_lines(path, [&](const Json& line) { metrics.add(line); });
  return metrics.json();
}

}  // namespace weft::report
