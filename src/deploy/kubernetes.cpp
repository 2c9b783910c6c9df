#include "deploy/kubernetes.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "deploy/pod.h"

namespace weft::deploy {
namespace {

constexpr int kRendezvousPort = 29500;
constexpr int kBadInputStatus = 2;
constexpr char kPodScript[] = "weft-mpi-pod";

constexpr std::string_view kWhyIpcLock =
    "RDMA pins the memory that it sends from, and a container may pin only a few MiB without the "
    "capability IPC_LOCK, which the restricted profile forbids. Where the nodes' runtime lifts "
    "that limit (weft deploy node-setup --runtime), pass --no-ipc-lock.";

constexpr std::string_view kNoIpcLockOverSsh =
    "an MPIJob's ranks start through ssh, which drops IPC_LOCK. For RDMA, the nodes need "
    "the setting that `weft deploy node-setup --runtime` prints. Then pass --no-ipc-lock.";

constexpr std::string_view kEfaNeedsCuda =
    "a distribution's libfabric has no CUDA, so with it every message passes through the host's "
    "memory. Build the image with the one from AWS's EFA installer, and deploy `doctor` first.";

constexpr std::string_view kOnStopping =
    "When a pod is told to stop, all save a checkpoint and exit, and new ones resume from it. Bad "
    "input ends the job at once.";

// Checks the form [NAMESPACE/]NAME[@INTERFACE] now, since Multus does so only after a pod is
// scheduled.
void check_network(std::string_view network) {
  constexpr size_t kLongestInterface = 15;
  const size_t at = network.find('@');
  const std::string_view names = network.substr(0, at);
  const size_t slash = names.find('/');
  if (slash != std::string::npos) require_name("--network", names.substr(0, slash), "-", 63);
  require_name("--network", names.substr(slash + 1), "-", 253);
  if (at != std::string::npos)
    require_name("--network", network.substr(at + 1), "-_.", kLongestInterface);
}

void check_names(const ClusterJob& job, const KubernetesOptions& options) {
  if (job.image.empty()) refuse("--image is required. docs/install.md says how to build one.");
  if (!options.name_space.empty()) require_name("--namespace", options.name_space, "-", 63);
  if (options.secret) require_name("--secret", *options.secret, "-.", 253);
  if (!options.pull_secret.empty()) require_name("--pull-secret", options.pull_secret, "-.", 253);
  if (!options.queue.empty()) require_name("--queue", options.queue, "-.", 63);
  for (const std::string& network : options.networks) check_network(network);
}

std::string prerequisites(const ClusterJob& job, const KubernetesOptions& options,
                          const std::vector<Volume>& volumes) {
  std::string text = "These must exist:";
  for (const Volume& volume : volumes) {
    text += fmt::format("\n- the claim {}, for {:?}{}", volume.claim, volume.path.string(),
                        job.nodes > 1 ? ", which several nodes can mount" : "");
  }
  for (const std::string& name : job.secrets) {
    text += fmt::format("\n- the key {} in the Secret {}", name, options.secret.value_or("weft"));
  }
  if (options.workload == Workload::kInferenceService) return text;
  return text +
         fmt::format(
             "\n- {}the Secret {}, with the key WEFT_JOB_TOKEN, and HF_TOKEN for a gated model",
             options.secret ? "" : "if you wish, ", options.secret.value_or("weft"));
}

void add_network_policy(Manifest& manifest, const ClusterJob& job) {
  const Json own = {{"matchLabels", labels_of(job)}};
  Json spec = {{"podSelector", own}, {"policyTypes", Json::array({"Ingress"})}};
  spec["ingress"][0]["from"][0]["podSelector"] = own;
  manifest.add("networking.k8s.io/v1", "NetworkPolicy", job.name, {{"spec", spec}});
}

// OpenShift's restricted-v2 with one capability, for this job's service account alone.
void add_constraint(Manifest& manifest, const ClusterJob& job, const KubernetesOptions& options) {
  constexpr char kName[] = "weft-ipc-lock";
  manifest.comment(kWhyIpcLock);
  manifest.comment(
      "This allows that one capability and nothing else. An administrator applies it.");
  manifest.add_to_cluster("security.openshift.io/v1", "SecurityContextConstraints", kName,
                          Json::parse(R"({
    "allowedCapabilities": ["IPC_LOCK"], "defaultAddCapabilities": [],
    "requiredDropCapabilities": ["ALL"], "priority": 0,
    "allowPrivilegedContainer": false, "allowPrivilegeEscalation": false,
    "allowHostDirVolumePlugin": false, "allowHostIPC": false, "allowHostNetwork": false,
    "allowHostPID": false, "allowHostPorts": false, "readOnlyRootFilesystem": true,
    "runAsUser": {"type": "MustRunAsRange"}, "seLinuxContext": {"type": "MustRunAs"},
    "fsGroup": {"type": "MustRunAs"}, "supplementalGroups": {"type": "RunAsAny"},
    "seccompProfiles": ["runtime/default"],
    "volumes": ["emptyDir", "persistentVolumeClaim", "secret"]})"));
  manifest.add("v1", "ServiceAccount", job.name, {{"automountServiceAccountToken", false}});

  Json role;
  role["rules"][0] = Json::parse(R"({"apiGroups": ["security.openshift.io"], "verbs": ["use"],
                                     "resources": ["securitycontextconstraints"]})");
  role["rules"][0]["resourceNames"].push_back(kName);
  manifest.add("rbac.authorization.k8s.io/v1", "Role", job.name, role);
  Json binding;
  binding["roleRef"] = {
      {"apiGroup", "rbac.authorization.k8s.io"}, {"kind", "Role"}, {"name", job.name}};
  binding["subjects"][0] = {{"kind", "ServiceAccount"}, {"name", job.name}};
  if (!options.name_space.empty()) binding["subjects"][0]["namespace"] = options.name_space;
  manifest.add("rbac.authorization.k8s.io/v1", "RoleBinding", job.name, binding);
}

Words with_arguments(Words command, const ClusterJob& job) {
  command.insert(command.end(), job.arguments.begin(), job.arguments.end());
  return command;
}

Json workload_metadata(const ClusterJob& job, const KubernetesOptions& options) {
  Json labels = labels_of(job);
  if (!options.queue.empty()) labels["kueue.x-k8s.io/queue-name"] = options.queue;
  return {{"labels", labels}};
}

// Preemption is no failure, and bad input is the last.
Json failure_policy() {
  Json preempted = {{"action", "Ignore"}};
  preempted["onPodConditions"][0] = {{"type", "DisruptionTarget"}, {"status", "True"}};
  const Json refused = {
      {"action", "FailJob"},
      {"onExitCodes", {{"operator", "In"}, {"values", Json::array({kBadInputStatus})}}}};
  return {{"rules", Json::array({preempted, refused})}};
}

void add_indexed_job(Manifest& manifest, ClusterJob job, const KubernetesOptions& options,
                     const std::vector<Volume>& volumes) {
  Json service = {
      {"clusterIP", "None"}, {"publishNotReadyAddresses", true}, {"selector", labels_of(job)}};
  service["ports"][0] = {{"name", "rendezvous"}, {"port", kRendezvousPort}};
  manifest.comment("Gives each pod a name, so that the others find the first.");
  manifest.add("v1", "Service", job.name, {{"spec", service}});

  job.environment.insert(job.environment.begin(),
                         {{"NNODES", std::to_string(job.nodes)},
                          {"MASTER_ADDR", job.name + "-0." + job.name},
                          {"MASTER_PORT", std::to_string(kRendezvousPort)}});
  if (job.has_ranks)
    job.arguments.insert(job.arguments.end(), {"--ranks", std::to_string(job.ranks)});
  Json pod = training_pod(job, options, volumes, with_arguments({"weft"}, job));
  pod["spec"].update({{"restartPolicy", "Never"}, {"subdomain", job.name}});

  Json spec = {{"completionMode", "Indexed"},
               {"completions", job.nodes},
               {"parallelism", job.nodes},
               {"backoffLimit", job.restarts * job.nodes},
               {"podFailurePolicy", failure_policy()},
               {"template", pod}};
  if (!job.has_ranks) {  // One node's failure must not cut the others' reports short.
    spec.erase("backoffLimit");
    spec["backoffLimitPerIndex"] = job.restarts;
  }
  if (job.trains) manifest.comment(kOnStopping);
  manifest.add("batch/v1", "Job", job.name,
               {{"metadata", workload_metadata(job, options)}, {"spec", spec}});
}

// Kubeflow's controller gives each pod the PET_ variables, from which weft starts its ranks.
void add_train_job(Manifest& manifest, const ClusterJob& job, const KubernetesOptions& options,
                   const std::vector<Volume>& volumes) {
  constexpr char kVersion[] = "trainer.kubeflow.org/v1alpha1";
  constexpr char kNode[] = "node";  // The controller finds the job and the container by this name.
  Json pod = training_pod(job, options, volumes, with_arguments({"weft"}, job));
  pod["spec"]["containers"][0]["name"] = kNode;
  pod["spec"]["restartPolicy"] = "Never";
  Json nodes = {{"name", kNode}};
  nodes["template"]["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] =
      "trainer";
  nodes["template"]["spec"] = {{"backoffLimit", job.restarts * job.nodes},
                               {"podFailurePolicy", failure_policy()},
                               {"template", pod}};
  Json runtime = {{"mlPolicy", {{"numNodes", job.nodes}, {"torch", Json::object()}}}};
  runtime["template"]["spec"]["replicatedJobs"].push_back(nodes);
  manifest.comment("Needs Kubeflow Trainer 2. Its torch policy only sets variables.");
  manifest.add(kVersion, "TrainingRuntime", job.name, {{"spec", runtime}});
  const Json spec = {{"runtimeRef", {{"kind", "TrainingRuntime"}, {"name", job.name}}},
                     {"trainer", {{"numNodes", job.nodes}, {"numProcPerNode", job.ranks}}}};
  if (job.trains) manifest.comment(kOnStopping);
  manifest.add(kVersion, "TrainJob", job.name,
               {{"metadata", workload_metadata(job, options)}, {"spec", spec}});
}

// Each node is a replica.
void add_inference_service(Manifest& manifest, const ClusterJob& job,
                           const KubernetesOptions& options, const std::vector<Volume>& volumes) {
  constexpr int kPort = 8080;
  Words command = with_arguments({"weft"}, job);
  command.insert(command.end(), {"--host", "0.0.0.0", "--port", std::to_string(kPort)});
  const Json pod = training_pod(job, options, volumes, command);
  Json predictor = pod["spec"];
  predictor.update(
      {{"minReplicas", job.nodes}, {"maxReplicas", job.nodes}, {"labels", labels_of(job)}});
  Json& container = predictor["containers"][0];
  container["name"] = "kserve-container";
  container["ports"][0] = {{"containerPort", kPort}, {"protocol", "TCP"}};
  container["readinessProbe"] = {{"httpGet", {{"path", "/health"}, {"port", kPort}}},
                                 {"timeoutSeconds", 5}};
  Json metadata = workload_metadata(job, options);
  metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local";
  metadata["annotations"] = pod["metadata"].value("annotations", Json::object());
  metadata["annotations"]["serving.kserve.io/deploymentMode"] = "RawDeployment";
  manifest.comment(
      "Needs KServe. Only the cluster reaches it, until its label networking.kserve.io/visibility "
      "is changed. Clients send the Secret's WEFT_API_KEY.");
  manifest.add("serving.kserve.io/v1beta1", "InferenceService", job.name,
               {{"metadata", metadata}, {"spec", {{"predictor", predictor}}}});
}

void add_mpi_job(Manifest& manifest, const ClusterJob& job, const KubernetesOptions& options,
                 const std::vector<Volume>& volumes) {
  if (std::ranges::count(job.arguments, ":") > 0)
    refuse("mpirun takes a lone `:` for its own. Join it to its option, as in --out=:");
  if (options.needs_ipc_lock()) {
    manifest.comment(fmt::format("Warning: {}", kNoIpcLockOverSsh));
    note("warning: {}", kNoIpcLockOverSsh);
  }
  const Words launch = {kPodScript, "launch", std::to_string(job.nodes * job.ranks), "weft"};
  const auto replicas = [](int64_t count, const char* policy, const Json& pod) {
    return Json{{"replicas", count}, {"restartPolicy", policy}, {"template", pod}};
  };
  Json spec = {{"mpiImplementation", "OpenMPI"},
               {"slotsPerWorker", job.ranks},
               {"sshAuthMountPath", "/etc/weft-ssh"},
               {"runPolicy", {{"backoffLimit", job.restarts}, {"cleanPodPolicy", "Running"}}}};
  spec["mpiReplicaSpecs"]["Launcher"] =
      replicas(1, "OnFailure", bare_pod(job, options, with_arguments(launch, job)));
  spec["mpiReplicaSpecs"]["Worker"] =
      replicas(job.nodes, "OnFailure", training_pod(job, options, volumes, {kPodScript, "serve"}));
  manifest.comment(
      "Needs Kubeflow's MPI Operator. When a pod is told to stop, the ranks save a checkpoint and "
      "exit, and the launcher starts them again once all workers are back.");
  manifest.add("kubeflow.org/v2beta1", "MPIJob", job.name,
               {{"metadata", workload_metadata(job, options)}, {"spec", spec}});
}

}  // namespace

Manifest kubernetes_manifest(const ClusterJob& job, const KubernetesOptions& options) {
  check_names(job, options);
  const std::vector<Volume> volumes = choose_volumes(job, options.volumes);
  Manifest manifest(options.name_space);
  manifest.comment(job.summary());
  manifest.comment(prerequisites(job, options, volumes));
  if (options.needs_ipc_lock() && options.platform == Platform::kKubernetes) {
    const std::string why = fmt::format(
        "{} Otherwise the namespace must be labelled "
        "pod-security.kubernetes.io/enforce=privileged.",
        kWhyIpcLock);
    manifest.comment(why);
    note("warning: {}", why);
  }
  if (options.efa > 0 && job.device == "cuda") {
    manifest.comment(fmt::format("Warning: {}", kEfaNeedsCuda));
    note("warning: {}", kEfaNeedsCuda);
  }
  if (options.workload != Workload::kInferenceService) add_network_policy(manifest, job);
  if (options.needs_ipc_lock() && options.platform == Platform::kOpenShift)
    add_constraint(manifest, job, options);
  if (options.workload == Workload::kInferenceService) {
    add_inference_service(manifest, job, options, volumes);
  } else if (options.workload == Workload::kTrainJob) {
    add_train_job(manifest, job, options, volumes);
  } else if (job.device == "cuda" || job.nodes == 1 || !job.has_ranks) {
    add_indexed_job(manifest, job, options, volumes);
  } else {
    add_mpi_job(manifest, job, options, volumes);
  }
  return manifest;
}

Manifest queue_manifest(const std::string& name, const std::string& name_space,
                        const Pairs& quotas) {
  constexpr char kVersion[] = "kueue.x-k8s.io/v1beta1";
  require_name("--name", name, "-.", 63);
  require_name("--namespace", name_space, "-", 63);
  Json group, resources;
  for (const auto& [resource, amount] : quotas) {
    require_label_key("--quota", resource);
    require_label("--quota", amount);
    group["coveredResources"].push_back(resource);
    resources.push_back({{"name", resource}, {"nominalQuota", amount}});
  }
  for (const char* needed : {"cpu", "memory"}) {
    if (std::ranges::count(quotas, needed, &Pairs::value_type::first) == 0)
      refuse("every pod asks for {0}, so the queue would admit none. Add --quota {0}=AMOUNT.",
             needed);
  }
  const std::string shared = name_space + "." + name;
  group["flavors"][0] = {{"name", shared}, {"resources", resources}};
  Json spec = {{"resourceGroups", Json::array({group})}};
  spec["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] = name_space;
  Manifest manifest(name_space);
  manifest.comment("Kueue starts a job's pods together, once these quotas have room for them all.");
  manifest.add_to_cluster(kVersion, "ResourceFlavor", shared, Json::object());
  manifest.add_to_cluster(kVersion, "ClusterQueue", shared, {{"spec", spec}});
  manifest.add(kVersion, "LocalQueue", name, {{"spec", {{"clusterQueue", shared}}}});
  return manifest;
}

}  // namespace weft::deploy
