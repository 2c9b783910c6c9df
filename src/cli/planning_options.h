#pragma once

// What `simulate` and `plan` have in common.

#include "session/model_setup.h"
#include "cluster/plan_files.h"

namespace weft::cli {

class PlanningCommand : public Command {
 protected:
  void declare_planning(Options& options);

  // The whole machine, with the device and the software that the options name.
  Machine open_machine() const;
  TrainerSettings settings_for(const Machine& machine) const;
  // The train command that runs `setup`.
  std::string command_for(const Setup& setup, const Machine& machine) const;
  // Writes what --out and --timeline ask for.
  void write_files(const Json& plans, const Plan& first, const Machine& machine) const;

  // For people, from plan_json(): "41d 3h, for 1.2M".
  std::string total_of(const Json& plan) const;

  std::string model_;
  StepOptions step_;
  std::optional<int64_t> devices_;
  Budget budget_;

 private:
  std::string machine_, machine_device_, stack_, out_, timeline_;
  std::optional<Objective> objective_;
  std::optional<DType> precision_;
  std::optional<AttentionKernels> attention_;
  bool from_scratch_ = false;
};

}  // namespace weft::cli
