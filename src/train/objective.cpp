#include "train/objective.h"

#include <algorithm>

#include "data/shape.h"

namespace weft {

// objectives/NAME.cpp defines NAME_objective(). The build lists those files.
#define WEFT_ENTRY(name) Objective name##_objective();
#include "objectives.inc"
#undef WEFT_ENTRY

std::span<const Objective> all_objectives() {
  static const std::vector<Objective> kAll = {
#define WEFT_ENTRY(name) name##_objective(),
#include "objectives.inc"
#undef WEFT_ENTRY
  };
  return kAll;
}

const Objective& objective_named(std::string_view name) {
  return *std::ranges::find(all_objectives(), name, &Objective::name);
}

const Objective& objective_for(DataKind data) { return objective_named(default_objective(data)); }

Totals& Totals::operator+=(const Totals& other) {
  for (const auto field : {&Totals::tokens, &Totals::supervised, &Totals::items, &Totals::loss})
    this->*field += other.*field;
  metrics.resize(std::max(metrics.size(), other.metrics.size()));
  for (size_t i = 0; i < other.metrics.size(); ++i)
    metrics[i] = {other.metrics[i].first, metrics[i].second + other.metrics[i].second};
  return *this;
}

}  // namespace weft
