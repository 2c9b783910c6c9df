#include "session/memory_fit.h"

#include "cluster/simulator.h"
#include "session/memory_options.h"
#include "train/agreement.h"

namespace weft {
namespace {

// A larger micro-batch takes more memory and is no faster.
constexpr int64_t kAmpleTokens = 8192;
// Libraries take a little memory that the plan doesn't count.
constexpr double kUsableMemory = 0.97;
// Candidates are ranked by their time on this machine. Cheaper cards have more bus for their FLOPs,
// so offloading is no worse there than it seems.
constexpr char kYardstick[] = "dgx-h100";
// Each thing that is offloaded must be worth this much speed, since it pins the host's memory.
constexpr double kLeastGain = 0.03;

int64_t largest_micro_batch(const TrainerSettings& settings, const Layout& layout) {
  // A mixture's balance loss costs a second forward pass under accumulation.
  if (settings.model.sparse_layers() > 0 && layout.pp == 1) return settings.batch;
  // A pipeline is busy only with as many micro-batches as it has stages.
  return std::min(kAmpleTokens / settings.row_tokens, settings.batch / layout.pp);
}

using Candidate = TrainerSettings;

// Each question is put to all ranks, so they take the same path.
class Fitter {
 public:
  Fitter(const StepOptions& given, const Groups& groups, const DeviceInfo& device)
      : given_(given),
        groups_(groups),
        device_(device),
        may_offload_(!given_offload(given) && !device.uses_host_memory) {}

  // The ways to divide a step, from the largest micro-batch down.
  std::vector<Candidate> divisions(const Candidate& start, std::optional<int64_t> most_rows) const {
    if (given_.batch) return {start};
    const int64_t rows = start.batch;
    const int64_t most =
        most_rows.value_or(given_.accum ? rows : largest_micro_batch(start, groups_.place.layout));
    std::vector<Candidate> all;
    for (int64_t batch = std::clamp<int64_t>(most, 1, rows); batch > 0; --batch) {
      if (rows % batch != 0) continue;
      all.push_back(start);
      all.back().batch = batch;
      if (!given_.accum) all.back().accum *= rows / batch;
    }
    return all;
  }

  // `start`, and then with more and more of its state on the host.
  std::vector<Candidate> placements(const Candidate& start) const {
    std::vector<Candidate> all = {start};
    for (const Offload offload : {Offload{.optimizer = true}, Offload{.weights = true},
                                  Offload{.optimizer = true, .weights = true}}) {
      if (!may_offload_ || (offload.optimizer && !start.learns) ||
          (offload.weights && start.generates))
        continue;
      all.push_back(start);
      all.back().offload = offload;
    }
    return all;
  }

  // `choice`, and then with fewer and fewer activations on the device.
  std::vector<Candidate> savings(Candidate choice) const {
    std::vector<Candidate> all = {choice};
    if (chooses_recompute(choice)) {
      for (const Recompute recompute : {Recompute::kSelective, Recompute::kFull}) {
        choice.recompute = recompute;
        all.push_back(choice);
      }
    }
    const bool may_recompute = choice.recompute != Recompute::kNone || !choice.learns;
    if (may_recompute && !given_.mlp_tile &&
        choice.capacity() / groups_.cp->size() > kUsualMlpTile) {
      choice.mlp_tile = kUsualMlpTile;
      all.push_back(choice);
    }
    if (may_offload_ && choice.recompute == Recompute::kFull) {
      choice.offload.activations = true;
      all.push_back(choice);
    }
    return all;
  }

  // The first of savings() that fits, with no more layers recomputed than it needs.
  std::optional<Candidate> mildest(const Candidate& start) const {
    const std::vector<Candidate> all = savings(start);
    const auto found = std::ranges::find_if(all, [&](const Candidate& c) { return fits(c); });
    if (found == all.end()) return {};
    Candidate choice = *found;
    if (choice.recompute == start.recompute || choice.mlp_tile != start.mlp_tile ||
        choice.offload.activations)
      return choice;
    int64_t too_few = 0, enough = std::ssize(choice.model.layers);
    for (Candidate trial = choice; enough - too_few > 1;) {
      const int64_t layers = (too_few + enough) / 2;
      trial.recompute_layers = layers;
      (fits(trial) ? enough : too_few) = layers;
      if (enough == layers) choice = trial;
    }
    return choice;
  }

  bool fits(const Candidate& choice) const {
    if (choice.capacity() > kMostMicroBatchTokens) return false;
    const MemoryPlan plan = plan_memory(choice, groups_.place, device_);
    const bool fits_device =
        static_cast<double>(plan.total()) <= kUsableMemory * static_cast<double>(device_.memory);
    return !any_rank(groups_.world, !plan.fits_host(device_) || !fits_device);
  }

  const Candidate& fastest(const std::vector<Candidate>& choices) const {
    if (choices.size() == 1) return choices[0];
    const Layout& layout = groups_.place.layout;
    const Machine machine = load_machine(kYardstick).for_job(layout.ranks());
    std::vector<double> row_seconds;
    row_seconds.reserve(choices.size());
    for (const Candidate& choice : choices) {
      const double handicap = 1 + kLeastGain * static_cast<double>(names_of(choice.offload).size());
      row_seconds.push_back(handicap *
                            Simulation({choice, layout}, machine.software).time(machine).seconds() /
                            static_cast<double>(choice.batch * choice.accum));
    }
    return choices[std::ranges::min_element(row_seconds) - row_seconds.begin()];
  }

 private:
  bool chooses_recompute(const Candidate& choice) const {
    return choice.learns && !given_.recompute && choice.recompute == Recompute::kNone;
  }

  const StepOptions& given_;
  const Groups& groups_;
  const DeviceInfo& device_;
  bool may_offload_;
};

}  // namespace

void fit_to_memory(TrainerSettings& settings, const StepOptions& given, const Groups& groups,
                   const DeviceInfo& device, std::optional<int64_t> most_rows) {
  const Fitter fitter(given, groups, device);
  std::vector<Candidate> divisions = fitter.divisions(settings, most_rows);
  // A smaller micro-batch costs less speed than anything else does.
  for (const Candidate& division : divisions) {
    if (!fitter.fits(division)) continue;
    settings = division;
    return;
  }
  // A CPU gains nothing by a larger one. A GPU may, most of all if weights cross the bus for each.
  if (device.uses_host_memory) divisions.erase(divisions.begin(), divisions.end() - 1);
  std::vector<Candidate> fitting;
  for (const Candidate& division : divisions) {
    for (const Candidate& placement : fitter.placements(division)) {
      if (std::optional<Candidate> choice = fitter.mildest(placement)) fitting.push_back(*choice);
    }
  }
  if (!fitting.empty()) {
    settings = fitter.fastest(fitting);
    return;
  }
  // The refusal names what else would do, beginning from this. That should need no offloading.
  settings = fitter.savings(divisions.back()).back();
  settings.offload = given_offload(given).value_or(Offload());
}

}  // namespace weft
