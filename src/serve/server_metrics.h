#pragma once

#include <array>
#include <mutex>

#include "core/units.h"
#include "infer/engine.h"

namespace weft::serve {

// The times count from the request's arrival to the first and the last of the new tokens.
struct ChoiceRecord {
  int64_t prompt_tokens = 0, new_tokens = 0;
  double first_s = 0, last_s = 0;
};

// What /metrics shows. Threads may share it.
class ServerMetrics {
 public:
  void count_response(int status);
  void count_choice(const ChoiceRecord& record, Finish finish);
  void set_engine_counts(const Engine::Counts& counts);

  // In Prometheus's text format.
  std::string text() const;

 private:
  struct Histogram {
    static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
                                           0.1,   0.25,   0.5,   1.0,  2.5,   5.0,
                                           10.0,  25.0,   50.0,  100., 250.,  500.};

    void observe(double seconds);
    std::string samples(std::string_view name) const;

    std::array<int64_t, kBounds.size()> at_most{};
    int64_t count = 0;
    double sum = 0;
  };

  struct Values {
    Engine::Counts engine;
    std::map<int, int64_t> responses;
    std::map<std::string_view, int64_t> finishes = {
        {"stop", 0}, {"length", 0}, {"cancelled", 0}, {"error", 0}};
    int64_t prompt_tokens = 0;
    Histogram first_token, per_token, whole;
  };

  mutable std::mutex mutex_;
  Values values_;
};

}  // namespace weft::serve
