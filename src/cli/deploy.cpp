#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/log.h"
#include "data/listing.h"
#include "data/open.h"
#include "deploy/kubernetes.h"
#include "deploy/node_setup.h"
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

std::string_view without_newline(std::string_view text) { return text.substr(0, text.size() - 1); }

// What the commands for each scheduler have in common.
class DeployJob : public Command {
 public:
  std::vector<std::string>* passed_on() final { return &train_words_; }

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
    options.add("--restarts", &job_.restarts, "How often the job may start again").within(0, 10000);
  }

  ClusterJob describe_job(std::string_view gpu_resource = {}) const {
    Words words = train_words_;
    if (!words.empty() && Path(words.front()).filename() == "weft") words.erase(words.begin());
    if (words.empty() || words.front() != "train")
      refuse("give the job's command after `--`, as in: -- train --model M --data F --out DIR");
    if (std::ranges::count(words, "--") > 0) refuse("there are two `--`. Leave the second out.");
    JobConfig train;
    ClusterJob job = job_;
    job.arguments = parse_train_command(words, train);
    check_training_options(train);
    if (train.ranks.count)
      refuse("leave --ranks out: --gpus-per-node or --ranks-per-node sets it.");
    if (train.checkpoints.overwrite)
      refuse("leave --overwrite out: a job resumes from what is in --out. Choose a new --out.");

    place_ranks(job, train.device.name, gpu_resource);
    if (!kind_of_device(job.device).may_have_fp8() && train.device.precision == DType::kE4M3)
      refuse("--precision fp8: the {} back end has no fp8 matmuls. Use bf16.", job.device);
    if (train.device.name != job.device)
      job.arguments.insert(job.arguments.end(), {"--device", job.device});
    if (!train.checkpoints.resume) job.arguments.emplace_back("--resume");
    job.out = train.out;
    for (const Words& files : {train.data.files, train.validation.files})
      std::ranges::copy(local_places(files), std::back_inserter(job.inputs));
    // These are inputs too, unless they name a model on the hub or a preset.
    for (const Path path : {train.model.name, train.model.tokenizer, train.layout.machine}) {
      if (std::error_code absent; path.is_absolute() || exists(path, absent))
        job.inputs.push_back(path);
    }
    if (train.data.chat_template) job.inputs.emplace_back(*train.data.chat_template);
    for (const std::string& path : {train.device.trace.timeline, train.device.trace.dump}) {
      if (!path.empty()) job.traces.emplace_back(path);
    }
    if (job.name.empty()) job.name = name_for(job.out);
    require_name("--name", job.name, "-", 45);  // Pods add a suffix, and may have 63 letters.
    if (std::isdigit(job.name.front())) refuse("--name {}: begin with a letter.", job.name);
    if (!job.image.empty()) require_word("--image", job.image);
    set_variables(job, variables_);
    request_memory(job, plan_rank(train, job));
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
      job.rank_gib = in_gib(plan->total());
      const double each = in_gib(plan->state() + plan->host) +
                          (kind_of_device(job.device).is_host ? *job.rank_gib : 0);
      job.memory_gib = static_cast<int64_t>(std::ceil((each + kRankOverheadGib) * job.ranks));
    } else if (!memory_gib_) {
      note("warning: asking for {} GiB a node, which --memory changes", job.memory_gib);
    }
    job.memory_gib = memory_gib_.value_or(job.memory_gib);
  }

  ClusterJob job_;
  Words train_words_, variables_;
  std::optional<int64_t> gpus_, ranks_, cpus_, memory_gib_;
  std::optional<std::string> device_;
};

class DeployKubernetes : public DeployJob {
 public:
  explicit DeployKubernetes(Platform platform) { cluster_.platform = platform; }

  void declare(Options& options) override {
    declare_job(options);
    options.section("Cluster");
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
    const Manifest manifest = kubernetes_manifest(describe_job(cluster_.gpu_resource), cluster_);
    print_verbatim(manifest.list(), without_newline(manifest.yaml()));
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
    print_verbatim({{"script", script}}, without_newline(script));
    return 0;
  }

 private:
  SlurmOptions cluster_;
};

class DeployNodeSetup : public Command {
 public:
  void declare(Options& options) override {
    options.choice("--platform", &setup_.platform,
                   {{"kubernetes", Platform::kKubernetes}, {"openshift", Platform::kOpenShift}},
                   "The kind of cluster");
    options.add("--driver-image", &setup_.driver_image,
                "A prebuilt driver; each node adds its kernel's version to the tag");
    options.choice("--driver", &setup_.driver, {{"i915", "i915"}, {"xe", "xe"}},
                   "The kernel module");
    options.add("--plugin-image", &setup_.plugin_image, "In place of the operator's default");
    options.add("--namespace", &setup_.name_space, "For the Module (default: its operator's)");
    options.add("--pull-secret", &setup_.pull_secret, "For a private driver image");
    options.choice("--runtime", &runtime_,
                   {{"containerd", Runtime::kContainerd},
                    {"containerd-1", Runtime::kContainerd1},
                    {"cri-o", Runtime::kCriO}},
                   "Print instead this runtime's setting for rootless access to devices");
  }

  int run() override {
    if (runtime_ && setup_.platform == Platform::kKubernetes) {
      const std::string setting = runtime_setting(*runtime_);
      print_verbatim({{"setting", setting}}, without_newline(setting));
      return 0;
    }
    if (runtime_.value_or(Runtime::kCriO) != Runtime::kCriO)
      refuse("OpenShift's runtime is cri-o. Pass --runtime cri-o.");
    const Manifest manifest = runtime_ ? runtime_machine_config() : node_manifest(setup_);
    print_verbatim(manifest.list(), without_newline(manifest.yaml()));
    return 0;
  }

 private:
  NodeSetup setup_;
  std::optional<Runtime> runtime_;
};

}  // namespace

std::unique_ptr<Command> deploy_kubernetes_command() {
  return std::make_unique<DeployKubernetes>(Platform::kKubernetes);
}
std::unique_ptr<Command> deploy_openshift_command() {
  return std::make_unique<DeployKubernetes>(Platform::kOpenShift);
}
std::unique_ptr<Command> deploy_slurm_command() { return std::make_unique<DeploySlurm>(); }
std::unique_ptr<Command> deploy_node_setup_command() { return std::make_unique<DeployNodeSetup>(); }

}  // namespace weft::cli
