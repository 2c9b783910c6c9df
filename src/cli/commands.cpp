#include "cli/commands.h"

namespace weft::cli {

std::vector<CommandEntry> all_commands() {
  std::vector<CommandEntry> commands;
  commands.push_back({"train", "Train or fine-tune a model", train_command()});
  commands.push_back(
      {"eval", "Measure a model's loss on data, or score its replies", eval_command()});
  commands.push_back(
      {"generate", "Continue a prompt, or each prompt in a file", generate_command()});
  commands.push_back({"chat", "Talk to a model", chat_command()});
  commands.push_back({"serve", "Serve a model with the OpenAI API", serve_command()});
  commands.push_back(
      {"export", "Write a model in another format, with its adapter merged", export_command()});
  commands.push_back(
      {"import", "Convert a config of TRL, Axolotl or LLaMA-Factory", import_command()});
  commands.push_back({"tokenize", "Turn text into token ids", tokenize_command()});
  commands.push_back({"data", "Show data as training would see it", data_command()});
  commands.push_back({"compare", "Find where two tensor dumps first differ", compare_command()});
  commands.push_back({"probe", "Measure this machine, for the planner", probe_command()});
  commands.push_back({"simulate", "Predict a job's time and memory", simulate_command()});
  commands.push_back(
      {"simulate transfer", "Predict one message's time", simulate_transfer_command()});
  commands.push_back({"plan", "Find the best layouts for a job", plan_command()});
  commands.push_back({"bench", "Measure speed"});
  commands.push_back({"bench train", "Random weights and tokens through the training step",
                      bench_train_command()});
  commands.push_back(
      {"bench generate", "Random weights through generation", bench_generate_command()});
  commands.push_back(
      {"bench grpo", "Random weights through rollouts and their update", bench_grpo_command()});
  commands.push_back({"bench collectives", "Messages between ranks, as nccl-tests times them",
                      bench_collectives_command()});
  commands.push_back(
      {"bench gemm", "gemm_batch beside the vendor's library", bench_gemm_command()});
  commands.push_back({"report", "Draw runs and plans as one HTML file", report_command()});
  commands.push_back({"deploy", "Turn a command into a cluster's job"});
  commands.push_back({"deploy kubernetes", "Objects for kubectl", deploy_kubernetes_command()});
  commands.push_back({"deploy openshift", "Objects for oc", deploy_openshift_command()});
  commands.push_back(
      {"deploy trainjob", "A TrainJob, for Kubeflow Trainer", deploy_trainjob_command()});
  commands.push_back(
      {"deploy kserve", "A KServe service, for weft serve", deploy_kserve_command()});
  commands.push_back({"deploy queue", "A Kueue queue, with its quotas", deploy_queue_command()});
  commands.push_back({"deploy slurm", "A script for sbatch", deploy_slurm_command()});
  commands.push_back(
      {"deploy node-setup", "What an administrator applies once", deploy_node_setup_command()});
  commands.push_back(
      {"doctor", "Say what works here, what doesn't, and how to fix it", doctor_command()});
  return commands;
}

}  // namespace weft::cli
