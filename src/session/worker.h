#pragma once

#include "session/job_config.h"

namespace weft {

class Rendezvous;
struct Machine;

// Opens the device, inside the wrappers that the trace options ask for. Among several ranks, each
// dumps into a folder of its own, and only rank 0 profiles and logs.
std::unique_ptr<Backend> open_backend(const JobConfig& config, const Rendezvous* rendezvous);

// The matmuls' type. Refuses one that the device lacks.
DType precision_on(const DeviceInfo& device, const DeviceOptions& options);

// One rank of a job: its device, and its connections to the other ranks.
class Worker {
 public:
  // `rendezvous` is null if there is only one rank. Refuses options that are out of range, or that
  // differ among the ranks.
  Worker(const JobConfig& config, Rendezvous* rendezvous);

  // Every rank calls these two.
  void make_groups(const Layout& layout) { groups_.emplace(*world_, layout); }
  Machine probe();

  Backend& backend() const { return *backend_; }
  // With the memory that this rank may use.
  const DeviceInfo& device() const { return device_; }
  DType precision() const { return precision_; }
  Communicator& world() const { return *world_; }
  bool has_groups() const { return groups_.has_value(); }
  const Groups& groups() const { return *groups_; }
  // Rank 0 writes the job's files and prints its result.
  bool leads() const { return world_->rank() == 0; }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> world_;
  std::optional<Groups> groups_;
  DeviceInfo device_;
  DType precision_;
  int local_rank_;
};

}  // namespace weft
