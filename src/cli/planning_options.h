#pragma once

// What `simulate` and `plan` have in common.

#include "cli/command_line.h"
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

  // Describes the total time and cost in a result of plan_json(), or returns "" if it has none.
  std::string total_of(const Json& plan) const;

  JobConfig config_;
  std::optional<int64_t> devices_;
  Budget budget_;

 private:
  std::string machine_device_, stack_, out_, timeline_;
  std::optional<AttentionKernels> attention_;
};

}  // namespace weft::cli
