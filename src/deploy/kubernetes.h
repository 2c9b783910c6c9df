#pragma once

#include "deploy/job.h"
#include "deploy/manifest.h"

namespace weft::deploy {

// kJob is an Indexed Job for CUDA and for one node, and otherwise an MPIJob.
enum class Workload : uint8_t { kJob, kTrainJob, kInferenceService };

struct KubernetesOptions {
  Workload workload = Workload::kJob;
  std::string queue;  // Kueue's LocalQueue.
  Platform platform = Platform::kKubernetes;
  std::string name_space, gpu_resource, pull_secret;
  std::optional<std::string> secret;  // By default "weft", which need not exist.
  Words volumes, node_selector;
  Words rdma;      // RESOURCE or RESOURCE=COUNT
  Words networks;  // Multus attachments
  int64_t efa = 0;
  int64_t user = 1000;  // OpenShift assigns its own user id.
  bool no_ipc_lock = false;

  bool needs_ipc_lock() const { return !rdma.empty() && !no_ipc_lock; }
};

// The workload, with all that it needs.
Manifest kubernetes_manifest(const ClusterJob& job, const KubernetesOptions& options);

// Kueue's objects for a queue in `name_space`. Each quota is a resource and its amount.
Manifest queue_manifest(const std::string& name, const std::string& name_space,
                        const Pairs& quotas);

}  // namespace weft::deploy
