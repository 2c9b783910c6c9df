#include "deploy/pod.h"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft::deploy {
namespace {

// In commands and variables, Kubernetes expands $(NAME) and makes $$ one $.
std::string unexpanded(std::string_view text) {
  std::string escaped;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) == "$(" || text.substr(i, 2) == "$$") escaped += '$';
    escaped += text[i];
  }
  return escaped;
}

std::string gibibytes(int64_t count) { return fmt::format("{}Gi", count); }

void mount(Json& spec, const std::string& name, const Json& source, const Path& path,
           bool read_only = false) {
  if (!source.is_null()) spec["volumes"].emplace_back(Json{{"name", name}}).update(source);
  Json& place = spec["containers"][0]["volumeMounts"].emplace_back(
      Json{{"name", name}, {"mountPath", path.string()}});
  if (read_only) place["readOnly"] = true;
}

Json devices_of(const ClusterJob& job, const KubernetesOptions& options) {
  Json devices = Json::object();
  const auto ask = [&](std::string_view option, const std::string& resource, int64_t count) {
    require_label_key(option, resource);
    if (resource.find('/') == std::string::npos)
      refuse("{} {}: write DOMAIN/NAME, as `kubectl describe node` shows it.", option, resource);
    if (count > 0) devices[resource] = count;
  };
  const char* usual = job.device == "sycl" ? "gpu.intel.com/i915" : "nvidia.com/gpu";
  ask("--gpu-resource", options.gpu_resource.empty() ? usual : options.gpu_resource, job.gpus());
  ask("--efa", "vpc.amazonaws.com/efa", options.efa);
  for (const std::string_view text : options.rdma) {
    const size_t sign = text.find('=');
    const std::string_view number = sign == std::string::npos ? "1" : text.substr(sign + 1);
    int count = 0;
    if (std::from_chars(number.begin(), number.end(), count).ptr != number.end() || count < 1)
      refuse("--rdma {:?}: write RESOURCE, or RESOURCE=COUNT.", text);
    ask("--rdma", std::string(text.substr(0, sign)), count);
  }
  return devices;
}

Json variables_of(const ClusterJob& job, const KubernetesOptions& options, const Path& lasting) {
  Json variables;  // By name, so that a later one replaces an earlier.
  const auto set = [&](const std::string& name, std::string_view value) {
    variables[name] = {{"name", name}, {"value", unexpanded(value)}};
  };
  const auto from_secret = [&](const std::string& name, bool optional) {
    variables[name] = {{"name", name}};
    variables[name]["valueFrom"]["secretKeyRef"] = {
        {"name", options.secret.value_or("weft")}, {"key", name}, {"optional", optional}};
  };
  set("HOME", "/tmp");
  set("HF_HOME", (lasting / ".huggingface").string());  // So that a restart downloads nothing.
  set("OMP_NUM_THREADS", std::to_string(job.cpus_per_rank()));  // A pod sees all its node's cores.
  from_secret("HF_TOKEN", true);
  from_secret("WEFT_JOB_TOKEN", !options.secret);
  if (options.efa > 0) {
    set("FI_PROVIDER", "efa");
    set("FI_EFA_USE_HUGE_PAGE", "0");  // The pod asks for none.
    // Without the second, NCCL takes sockets if the plugin fails.
    for (const char* name : {"NCCL_NET_PLUGIN", "NCCL_NET"}) {
      if (job.device == "cuda") set(name, "weft");
    }
  }
  for (const auto& [name, value] : job.environment) set(name, value);
  for (const std::string& name : job.secrets) from_secret(name, false);
  Json list;
  for (Json& variable : variables) list.push_back(std::move(variable));
  return list;
}

}  // namespace

Json labels_of(const ClusterJob& job) {
  return {{"app.kubernetes.io/name", "weft"}, {"app.kubernetes.io/instance", job.name}};
}

Json bare_pod(const ClusterJob& job, const KubernetesOptions& options, const Words& command) {
  Json container = {{"name", "weft"}, {"image", job.image}, {"workingDir", kWorkFolder}};
  for (const std::string& word : command) {
    container[container.contains("command") ? "args" : "command"].push_back(unexpanded(word));
  }
  container["terminationMessagePolicy"] = "FallbackToLogsOnError";
  container["resources"]["requests"] = {{"cpu", "250m"}, {"memory", "256Mi"}};
  container["resources"]["limits"]["memory"] = "1Gi";
  container["securityContext"] = {{"allowPrivilegeEscalation", false},
                                  {"readOnlyRootFilesystem", true},
                                  {"capabilities", {{"drop", Json::array({"ALL"})}}}};

  Json spec = {{"terminationGracePeriodSeconds", job.grace},
               {"automountServiceAccountToken", false},
               {"enableServiceLinks", false},
               // Weft is then not process 1, which would miss a SIGTERM before training begins.
               {"shareProcessNamespace", true}};
  Json security = {{"runAsNonRoot", true}, {"seccompProfile", {{"type", "RuntimeDefault"}}}};
  if (options.platform == Platform::kKubernetes) {
    for (const char* key : {"runAsUser", "runAsGroup", "fsGroup"}) security[key] = options.user;
  }
  security["fsGroupChangePolicy"] = "OnRootMismatch";
  spec["securityContext"] = security;
  if (!options.pull_secret.empty()) spec["imagePullSecrets"][0]["name"] = options.pull_secret;
  spec["containers"].push_back(container);
  mount(spec, "tmp", {{"emptyDir", Json::object()}}, "/tmp");
  return {{"metadata", {{"labels", labels_of(job)}}}, {"spec", spec}};
}

Json training_pod(const ClusterJob& job, const KubernetesOptions& options,
                  const std::vector<Volume>& volumes, const Words& command) {
  Json pod = bare_pod(job, options, command);
  if (!options.networks.empty()) {
    pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] =
        fmt::to_string(fmt::join(options.networks, ","));
  }
  Json& spec = pod["spec"];
  for (const auto& [label, value] : split_pairs("--node-selector", options.node_selector)) {
    require_label_key("--node-selector", label);
    if (!value.empty()) require_label("--node-selector", value);
    spec["nodeSelector"][label] = value;
  }

  if (!job.trains && job.nodes > 1) {  // A check should see as many machines as it has pods.
    spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0] = {
        {"labelSelector", {{"matchLabels", labels_of(job)}}},
        {"topologyKey", "kubernetes.io/hostname"}};
  }

  const Json devices = devices_of(job, options);
  for (const auto& device : devices.items()) {
    spec["tolerations"].push_back(
        {{"key", device.key()}, {"operator", "Exists"}, {"effect", "NoSchedule"}});
  }
  const Json in_memory = {{"medium", "Memory"}, {"sizeLimit", gibibytes(job.ranks + 1)}};
  mount(spec, "shm", {{"emptyDir", in_memory}}, "/dev/shm");
  std::map<std::string, std::string> names;  // A pod that lists one claim twice never starts.
  for (const auto& [claim, path, read_only] : volumes) {
    const auto [name, is_new] = names.emplace(claim, fmt::format("volume-{}", names.size()));
    const Json source = {{"persistentVolumeClaim", {{"claimName", claim}}}};
    mount(spec, name->second, is_new ? source : Json(), path, read_only);
  }

  Json& container = spec["containers"][0];
  const bool has_lasting = !volumes.empty() && !volumes.front().read_only;
  container["env"] = variables_of(job, options, has_lasting ? volumes.front().path : "/tmp");
  Json& resources = container["resources"];
  resources["requests"] = {{"cpu", job.cpus}, {"memory", gibibytes(job.memory_gib)}};
  resources["limits"]["memory"] = gibibytes(2 * job.memory_gib);
  for (Json& amounts : resources) amounts.update(devices);
  if (options.needs_ipc_lock()) {
    container["securityContext"]["capabilities"]["add"].push_back("IPC_LOCK");
    if (options.platform == Platform::kOpenShift) spec["serviceAccountName"] = job.name;
  }
  return pod;
}

}  // namespace weft::deploy
