#include "session/resume.h"

#include "core/error.h"
#include "formats/checksum.h"
#include "pretrained/model_writer.h"
#include "train/identity.h"

namespace weft {

RunState starting_state(const JobConfig& config, Checkpoints& checkpoints) {
  if (!config.checkpoints.resume) return {};
  RunState state = checkpoints.find_newest().value_or(RunState());
  if (state.step == 0 && checkpoints.has_damaged() && !config.checkpoints.overwrite) {
    const bool has_model = !model_files_in(config.out).empty();
    refuse(
        "{} has no whole checkpoint to resume from, and is left as it is. {}Restore one, or pass "
        "--overwrite to start again.",
        config.out, has_model ? "Its finished model can be another run's --model. " : "");
  }
  if (const std::optional<int64_t> steps = config.schedule.steps; steps && *steps < state.step) {
    refuse(
        "--steps {}: {} has already reached step {}. To make a model of an earlier checkpoint, "
        "give its folder to weft export as --model.",
        *steps, config.out, state.step);
  }
  return state;
}

void check_identity(RunState& state, const JobConfig& config, const RunPlan& plan,
                    const ModelFiles& model, const RegionSource& stored, Communicator& world) {
  const bool from_scratch = config.model.from_scratch;
  Identity identity = sampled_identity(plan.trainer, stored, from_scratch, *plan.data, config.data);
  require_agreement(world, in_users_words(identity, model.settings));
  // These checksums read whole files, so one rank computes them for all.
  const auto from_first_rank = [&](const auto& compute) {
    return first_ranks_text(world, world.rank() == 0 ? compute() : std::string());
  };
  if (!from_scratch) {
    identity["all_weights"] =
        from_first_rank([&] { return model.base_checksum() + model.adapter_checksum(); });
  }
  identity["--objective"] = plan.trainer.objective->name;
  if (const std::optional<ModelFiles>& teacher = plan.teacher) {
    identity["--teacher"] =
        from_first_rank([&] { return teacher->base_checksum() + teacher->adapter_checksum(); });
  }
  identity["shards"] = from_first_rank([&] { return hex(plan.data->shards_checksum()); });
  require_same_run(state, identity, model, config.out, config.checkpoints.new_data);
  state.job = identity;
  state.config = model.settings;
}

}  // namespace weft
