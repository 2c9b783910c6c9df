#pragma once

#include "deploy/kubernetes.h"
#include "deploy/volumes.h"

namespace weft::deploy {

// The labels that select a job's pods.
Json labels_of(const ClusterJob& job);

// The template of a rootless pod that runs `command`, with little else.
Json bare_pod(const ClusterJob& job, const KubernetesOptions& options, const Words& command);

// The same, with a node's share of devices, memory, volumes and variables.
Json training_pod(const ClusterJob& job, const KubernetesOptions& options,
                  const std::vector<Volume>& volumes, const Words& command);

}  // namespace weft::deploy
