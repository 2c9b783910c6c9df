#pragma once

#include <memory>

#include "cli/command_line.h"

namespace weft::cli {

std::vector<CommandEntry> all_commands();

// Each is defined in the file of its name.
std::unique_ptr<Command> bench_gemm_command();
std::unique_ptr<Command> bench_collectives_command();
std::unique_ptr<Command> bench_generate_command();
std::unique_ptr<Command> bench_grpo_command();
std::unique_ptr<Command> bench_train_command();
std::unique_ptr<Command> chat_command();
std::unique_ptr<Command> compare_command();
std::unique_ptr<Command> data_command();
std::unique_ptr<Command> deploy_kubernetes_command();
std::unique_ptr<Command> deploy_node_setup_command();
std::unique_ptr<Command> deploy_openshift_command();
std::unique_ptr<Command> deploy_trainjob_command();
std::unique_ptr<Command> deploy_kserve_command();
std::unique_ptr<Command> deploy_queue_command();
std::unique_ptr<Command> deploy_slurm_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> eval_command();
std::unique_ptr<Command> export_command();
std::unique_ptr<Command> generate_command();
std::unique_ptr<Command> import_command();
std::unique_ptr<Command> plan_command();
std::unique_ptr<Command> probe_command();
std::unique_ptr<Command> report_command();
std::unique_ptr<Command> serve_command();
std::unique_ptr<Command> simulate_command();
std::unique_ptr<Command> simulate_transfer_command();
std::unique_ptr<Command> train_command();
std::unique_ptr<Command> tokenize_command();

}  // namespace weft::cli
