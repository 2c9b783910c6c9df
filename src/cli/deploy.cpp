#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/deploy_command.h"
#include "core/error.h"
#include "core/log.h"
#include "data/listing.h"
#include "data/open.h"
#include "deploy/kubernetes.h"
#include "deploy/slurm.h"
#include "model/layout_check.h"
#include "session/job_checks.h"
#include "session/layout_choice.h"
#include "session/memory_fit.h"
#include "session/model_setup.h"

namespace weft::cli {
namespace {

using namespace deploy;

// A rank's libraries, tokenizer, data and share of /dev/shm.
constexpr double kRankOverheadGib = 3;
constexpr int64_t kUnplannedRankGib = 32;

// The memory of the rank that needs most, or nothing if the model or the machine file is not here.
std::optional<MemoryPlan> plan_rank(const JobConfig& train, const ClusterJob& job) {
  const int ranks = static_cast<int>(job.nodes * job.ranks);
  const bool automatic = train.layout.is_auto();
  const Layout layout = automatic ? Layout() : Layout::parse(train.layout.text, ranks);
  std::optional<Machine> machine;
  try {
    if (!train.layout.machine.empty()) machine = load_machine(train.layout.machine);
    if (automatic && !machine) fail("--layout auto has no --machine.");
    resolve_model(train.model.name, Need::kConfig);
  } catch (const Error& error) {
    note("warning: the job's memory can't be planned from here: {}", error.what());
    return {};
  }
  if (machine && !machine->device.kind().has_backend()) refuse_device(machine->device.name);

  ModelFiles files = open_files(train.model, Need::kConfig);
  const std::optional<double> limit = train.device.memory_limit;
  const DeviceInfo device{
      .name = job.device,
      .memory = limit ? static_cast<int64_t>(*limit * kGiB) : INT64_MAX,
      .fastest = kind_of_device(job.device).is_host ? DType::kF32 : DType::kBF16,
      .uses_host_memory = kind_of_device(job.device).is_host};
  TrainerSettings settings =
      trainer_settings(train, files, train.device.precision.value_or(device.fastest));
  DataOptions data = train.data;
  data.kind = wanted_kind(train);
  settings.expect(objective_of(train, foresee_kind(data).value_or(DataKind::kStream)));
  if (samples_completions(train)) {
    note("warning: the job's memory depends on its prompts' lengths. weft simulate can plan it.");
    return {};
  }
  if (automatic) return best_plan(train.layout, settings, ranks, *machine).memory;
  check_layout(files.config, layout, settings.accum, ranks);
  if (SilentCommunicator world(0, ranks); limit)
    fit_to_memory(settings, train.step, Groups(world, layout), device);
  // A pipeline's first stage holds the most activations, and its last the logits.
  const MemoryPlan first = require_memory(settings, {layout, 0}, device);
  const MemoryPlan last = require_memory(settings, {layout, ranks - 1}, device);
  return first.total() > last.total() ? first : last;
}

CommandEntry command_in(const Words& words) {
  const std::string line = fmt::format("{} ", fmt::join(words, " "));
  CommandEntry longest;
  for (CommandEntry& entry : all_commands()) {
    if (entry.command && line.starts_with(entry.name + " ")) longest = std::move(entry);
  }
  if (!longest.command || longest.name == "chat" || longest.name.starts_with("deploy"))
    refuse("give the job's command after `--`, as in: -- train --model M --data F --out DIR");
  return longest;
}

bool has_option(const Options& table, std::string_view name) {
  return std::ranges::count(table.rows(), name, &Option::name) > 0;
}

// None if the command lacks the option, or it isn't set.
Words texts_of(Options& table, std::string_view name) {
  Words texts;
  for (const Json& value : has_option(table, name) ? table[name].value() : Json()) {
    if (value != Json(""))
      texts.push_back(value.is_string() ? value.get<std::string>() : value.dump());
  }
  return texts;
}

void find_paths(Options& table, ClusterJob& job) {
  for (const std::string& out : texts_of(table, "--out")) job.out = out;
  for (const char* name : {"--data", "--eval-data"})
    std::ranges::copy(local_places(texts_of(table, name)), std::back_inserter(job.inputs));
  // These are inputs too, unless they name a model on the hub or a preset.
  for (const char* name : {"--model", "--base", "--teacher", "--tokenizer", "--machine"}) {
    for (const Path path : texts_of(table, name)) {
      if (std::error_code absent; path.is_absolute() || exists(path, absent))
        job.inputs.push_back(path);
    }
  }
  for (const char* name : {"--chat-template", "--json-schema"})
    std::ranges::copy(texts_of(table, name), std::back_inserter(job.inputs));
  for (const char* name : {"--timeline", "--dump"})
    std::ranges::copy(texts_of(table, name), std::back_inserter(job.traces));
}

void prepare_training(const JobConfig& train, ClusterJob& job) {
  check_training_options(train);
  if (train.checkpoints.overwrite)
    refuse("leave --overwrite out: a job resumes from what is in --out. Choose a new --out.");
  if (!train.checkpoints.resume) job.arguments.emplace_back("--resume");
}

// What the commands for each scheduler have in common.
class DeployJob : public DeployCommand {
 public:
  std::vector<std::string>* passed_on() final { return &command_; }

 protected:
  void declare_job(Options& options) {
    options.add("--nodes", &job_.nodes, "How many machines").within(1, 16384);
    options.add("--gpus-per-node", &gpus_, "0 trains on the processors (default: 1)").within(0, 64);
    options.add("--ranks-per-node", &ranks_, "On processors (default: 1)").within(1, 64);
    options.add("--device", &device_, "cuda, sycl or cpu (default: train's, or cuda with GPUs)");
    options.add("--image", &job_.image, "The container image");
    options.add("--name", &job_.name, "The job's name (default: from train's --out)");
    options.add("--cpus-per-node", &cpus_, "Cores (default: 4 for each rank)").within(1, 4096);
    options.add("--memory", &memory_gib_, "GiB on each node (default: from the memory plan)")
        .within(1, 1 << 20);
    options.add("--env", &variables_,
                "Variables for the ranks, as NAME=VALUE; for a secret, NAME alone");
    options.add("--grace", &job_.grace, "Seconds in which to finish a step and save")
        .within(1, 65535);
    options
        .add("--restarts", &restarts_,
             "How often the job may start again (default: 20 for train, or else 0)")
        .within(0, 10000);
  }

  // `serves` says whether the command must be serve, or must not.
  ClusterJob describe_job(std::string_view gpu_resource = {}, bool serves = false) const {
    Words words = command_;
    if (!words.empty() && Path(words.front()).filename() == "weft") words.erase(words.begin());
    if (std::ranges::count(words, "--") > 0) refuse("there are two `--`. Leave the second out.");
    const CommandEntry entry = command_in(words);
    if ((entry.name == "serve") != serves)
      refuse("`weft deploy kserve` is for serve, and only for that.");
    ClusterJob job = job_;
    job.trains = entry.name == "train";
    job.restarts = restarts_.value_or(job.trains ? job.restarts : 0);
    JobConfig train;
    Options table("weft " + entry.name);
    job.trains ? add_training_options(table, train) : entry.command->declare(table);
    add_general_options(table, *entry.command);
    job.arguments = parse_command(entry.name, words, table);

    job.has_ranks = has_option(table, "--ranks");
    if (!texts_of(table, "--ranks").empty())
      refuse("leave --ranks out: --gpus-per-node or --ranks-per-node sets it.");
    if (!job.has_ranks && !serves && entry.name != "doctor" && job.nodes > 1)
      refuse("weft {} runs in one process. Leave --nodes out.", entry.name);
    const Words device = texts_of(table, "--device");
    place_ranks(job, device.empty() ? "auto" : device[0], gpu_resource);
    if (!device.empty() && device[0] != job.device)
      job.arguments.insert(job.arguments.end(), {"--device", job.device});
    if (!device.empty() && !kind_of_device(job.device).may_have_fp8() &&
        texts_of(table, "--precision") == Words{"fp8"})
      refuse("--precision fp8: the {} back end has no fp8 matmuls. Use bf16.", job.device);
    find_paths(table, job);
    if (job.trains) prepare_training(train, job);
    if (job.name.empty()) job.name = name_for(job.out.empty() ? entry.name : job.out.string());
    require_name("--name", job.name, "-", 45);  // Pods add a suffix, and may have 63 letters.
    if (std::isdigit(job.name.front())) refuse("--name {}: begin with a letter.", job.name);
    if (!job.image.empty()) require_word("--image", job.image);
    set_variables(job, variables_);
    if (serves) job.secrets.emplace_back("WEFT_API_KEY");
    const bool has_model = has_option(table, "--model");
    request_memory(job, job.trains  ? plan_rank(train, job)
                        : has_model ? std::nullopt
                                    : std::optional(MemoryPlan()));
    return job;
  }

 private:
  void place_ranks(ClusterJob& job, const std::string& trains_on, std::string_view resource) const {
    job.device = choose_device(device_.value_or(trains_on), resource, gpus_.value_or(!ranks_) > 0);
    if (trains_on != "auto" && trains_on != job.device)
      refuse("--device is {} before `--`, and {} after it. Keep one.", job.device, trains_on);
    const bool on_cpu = kind_of_device(job.device).is_host;
    if (gpus_ && (*gpus_ == 0) != on_cpu)
      refuse("--gpus-per-node {} doesn't go with {}. Change one.", *gpus_, job.device);
    if (ranks_ && !on_cpu) refuse("--ranks-per-node is for cpu. On GPUs, each has one rank.");
    job.ranks = (on_cpu ? ranks_ : gpus_).value_or(1);
    job.cpus = cpus_.value_or(4 * job.ranks);
  }

  // The host holds a copy of the state while it saves; on cpu, it is the device too.
  void request_memory(ClusterJob& job, const std::optional<MemoryPlan>& plan) const {
    job.memory_gib = kUnplannedRankGib * job.ranks;
    if (plan) {
      if (job.trains) job.rank_gib = in_gib(plan->total());
      const double each = in_gib(plan->state() + plan->host) +
                          (kind_of_device(job.device).is_host ? in_gib(plan->total()) : 0);
      job.memory_gib = static_cast<int64_t>(std::ceil((each + kRankOverheadGib) * job.ranks));
    } else if (!memory_gib_) {
      note("warning: asking for {} GiB a node, which --memory changes", job.memory_gib);
    }
    job.memory_gib = memory_gib_.value_or(job.memory_gib);
  }

  ClusterJob job_;
  Words command_, variables_;
  std::optional<int64_t> gpus_, ranks_, cpus_, memory_gib_, restarts_;
  std::optional<std::string> device_;
};

class DeployKubernetes : public DeployJob {
 public:
  DeployKubernetes(Platform platform, Workload workload)
      : cluster_{.workload = workload, .platform = platform} {}

  void declare(Options& options) override {
    declare_job(options);
    options.section("Cluster");
    if (cluster_.workload != Workload::kJob) add_platform_option(options, cluster_.platform);
    options.add("--queue", &cluster_.queue, "The Kueue queue to wait in");
    options.add("--namespace", &cluster_.name_space, "By default, the one that it is applied in");
    options.add("--volume", &cluster_.volumes,
                "CLAIM:/PATH, or CLAIM:/PATH:ro (default: weft-out and weft-data)");
    options.add("--secret", &cluster_.secret, "Holds WEFT_JOB_TOKEN and HF_TOKEN (default: weft)");
    options.add("--pull-secret", &cluster_.pull_secret, "For a private image");
    options.add("--node-selector", &cluster_.node_selector, "Nodes' labels, as NAME=VALUE")
        .comma_separated();
    options.add("--gpu-resource", &cluster_.gpu_resource,
                "Such as gpu.intel.com/xe (default: nvidia.com/gpu, or gpu.intel.com/i915)");
    if (cluster_.platform == Platform::kKubernetes)
      options.add("--user", &cluster_.user, "The pods' user and group id").within(1);
    options.section("Network");
    options.add("--rdma", &cluster_.rdma, "RDMA devices for each pod, as RESOURCE[=COUNT]");
    options.add("--network", &cluster_.networks, "Multus attachments").comma_separated();
    options.add("--efa", &cluster_.efa, "EFA devices for each pod").within(0, 64);
    options.add("--no-ipc-lock", &cluster_.no_ipc_lock, "The nodes let any pod pin memory");
  }

  int run() override {
    const bool serves = cluster_.workload == Workload::kInferenceService;
    print_manifest(kubernetes_manifest(describe_job(cluster_.gpu_resource, serves), cluster_));
    return 0;
  }

 private:
  KubernetesOptions cluster_;
};

class DeploySlurm : public DeployJob {
 public:
  void declare(Options& options) override {
    declare_job(options);
    options.section("Cluster");
    options.add("--time", &cluster_.time, "The limit of each turn in the queue");
    options.add("--partition", &cluster_.partition, "As sbatch takes it");
    options.add("--account", &cluster_.account, "As sbatch takes it");
  }

  int run() override {
    const std::string script = slurm_script(describe_job(), cluster_);
    print_text("script", script);
    return 0;
  }

 private:
  SlurmOptions cluster_;
};

}  // namespace

std::unique_ptr<Command> deploy_kubernetes_command() {
  return std::make_unique<DeployKubernetes>(Platform::kKubernetes, Workload::kJob);
}
std::unique_ptr<Command> deploy_openshift_command() {
  return std::make_unique<DeployKubernetes>(Platform::kOpenShift, Workload::kJob);
}
std::unique_ptr<Command> deploy_trainjob_command() {
  return std::make_unique<DeployKubernetes>(Platform::kKubernetes, Workload::kTrainJob);
}
std::unique_ptr<Command> deploy_kserve_command() {
  return std::make_unique<DeployKubernetes>(Platform::kKubernetes, Workload::kInferenceService);
}
std::unique_ptr<Command> deploy_slurm_command() { return std::make_unique<DeploySlurm>(); }

}  // namespace weft::cli
