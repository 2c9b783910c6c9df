#include "cluster/floors.h"

#include <algorithm>

namespace weft {

Floors::Floors(const ModelConfig& model, const Machine& machine) : machine_(machine) {
  for (const LayerConfig& layer : model.layers) {
    const auto alike = [&](const LayerConfig& kind) {
      return kind.window == layer.window && kind.sparse == layer.sparse;
    };
    kind_of_.push_back(std::ranges::find_if(kinds_, alike) - kinds_.begin());
    if (kind_of_.back() == kinds_.size()) kinds_.push_back(layer);
  }
}

const Floors::Costs& Floors::costs_of(const Setup& setup) {
  const Layout& l = setup.layout;
  const TrainerSettings& s = setup.settings;
  const auto [entry, fresh] =
      known_.try_emplace({l.dp, l.zero, l.tp, l.sp, l.ep, s.batch, static_cast<int>(s.recompute)});
  Costs& costs = entry->second;
  if (!fresh) return costs;
  Setup cut = setup;
  cut.layout.pp = cut.layout.vpp = 1;
  cut.settings.accum = 1;
  for (const LayerConfig& kind : kinds_) {
    const auto cost_with = [&](size_t layers) {
      cut.settings.model.layers.assign(layers, kind);
      const Rehearsal rehearsal = rehearse(cut, 0, machine_.software);
      return Cost{busy_seconds(rehearsal, machine_), static_cast<double>(rehearsal.kept_bytes),
                  static_cast<double>(rehearsal.state_bytes)};
    };
    const Cost one = cost_with(1), two = cost_with(2);
    costs.layers.push_back({two.seconds - one.seconds, two.kept - one.kept, two.state - one.state});
    costs.rest = std::min(costs.rest, 2 * one.seconds - two.seconds);
  }
  return costs;
}

double Floors::seconds(const Setup& setup) {
  const Layout& layout = setup.layout;
  // Sharding only adds to the time, so all its stages share one bound.
  Setup plain = setup;
  plain.layout.dp = layout.ep;
  plain.layout.zero = 0;
  const Costs& costs = costs_of(plain);
  const std::vector<int64_t> bounds = chunk_bounds(setup.settings.model, layout);
  std::vector<double> own(layout.pp), before(layout.pp + 1);
  double all = costs.rest;
  for (int chunk = 0; chunk < layout.chunks(); ++chunk) {
    double seconds = 0;
    for (int64_t i = bounds[chunk]; i < bounds[chunk + 1]; ++i)
      seconds += costs.layers[kind_of_[i]].seconds;
    own[chunk % layout.pp] += seconds;
    if (chunk < layout.pp) before[chunk + 1] = before[chunk] + seconds;
    all += seconds;
  }
  // A stage starts when the first micro-batch has reached it, and the last must go back after it.
  const auto micro_batches = static_cast<double>(setup.settings.accum);
  double least = micro_batches * all / layout.pp;
  for (int stage = 0; stage < layout.pp; ++stage) {
    least = std::max(least, before[stage] + micro_batches * own[stage]);
  }
  return least;
}

double Floors::bytes(const Setup& setup) {
  const Layout& layout = setup.layout;
  // Activations don't depend on the sharding, nor the state on the batch.
  Setup plain = setup, small = setup;
  plain.layout.dp = layout.ep;
  plain.layout.zero = small.layout.sp = 0;
  small.settings.batch = 1;
  small.settings.recompute = Recompute::kFull;
  const Costs& activations = costs_of(plain);
  const Costs& state = costs_of(small);
  const std::vector<int64_t> bounds = chunk_bounds(setup.settings.model, layout);
  const auto in_chunk = [&](int chunk, const Costs& costs, double Cost::* part) {
    double sum = 0;
    for (int64_t i = bounds[chunk]; i < bounds[chunk + 1]; ++i)
      sum += costs.layers[kind_of_[i]].*part;
    return sum;
  };
  const auto filling = static_cast<int>(std::min<int64_t>(setup.settings.accum, 3 * layout.pp));
  double most = 0;
  for (int stage = 0; stage < std::min(layout.pp, 4); ++stage) {  // The early ones keep most.
    double held = 0;
    for (int chunk = stage; chunk < layout.chunks(); chunk += layout.pp)
      held += in_chunk(chunk, state, &Cost::state);
    for (const Action& action : computations(layout, stage, filling, true)) {
      held += (action.backward ? -1 : 1) * in_chunk(action.chunk, activations, &Cost::kept);
      most = std::max(most, held);
    }
  }
  return most;
}

}  // namespace weft
