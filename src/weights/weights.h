#pragma once

#include <unordered_map>
#include <utility>

#include "parallel/groups.h"
#include "weights/bucket.h"
#include "weights/offload.h"

namespace weft {

// One rank's values of a model's parameters, with their gradients and the optimizer's state. It
// does data parallelism's communication: a unit is opened before it is used, and closed after.
class Weights {
 public:
  // All values are zero at first. `units` must outlive this. What is sharded or offloaded is
  // gathered into `arena`.
  Weights(Backend& backend, Arena& arena, const Groups& groups, DType precision,
          const std::deque<Unit>& units, Offload offload = {});

  Backend& backend() const { return backend_; }
  const Groups& groups() const { return groups_; }
  DType activation_type() const { return activation_type_; }
  // The rows of a micro-batch of `count` tokens, in a job whose largest has `capacity`.
  Rows token_rows(int64_t count, int64_t capacity) const;

  const DeviceParameter& operator[](const Parameter* parameter) const {
    return *held_.at(parameter);
  }
  // Both are absent for a null parameter, which is how a layer leaves out its bias.
  Tensor value(const Parameter* p) const { return p != nullptr ? (*this)[p].value : Tensor(); }
  Tensor grad(const Parameter* p) const { return p != nullptr ? (*this)[p].grad : Tensor(); }
  // Asked before each matmul into a linear layer's gradient. The first since the gradient was
  // cleared may overwrite it, which saves reading it.
  bool must_add_to_grad(const Parameter* p) {
    return !std::exchange(held_.at(p)->grad_is_zero, false);
  }

  // It starts as zeros. compute(tensor) is called first if any value has changed since the last
  // call.
  template <class Compute>
  const Tensor& derived(const Derived* matrix, const Compute& compute) {
    Kept& kept = derived_.at(matrix);
    if (std::exchange(kept.version, version_) != version_) compute(kept.values);
    return kept.values;
  }
  int64_t derived_bytes() const;

  std::deque<Bucket>& buckets() { return buckets_; }
  const std::deque<Bucket>& buckets() const { return buckets_; }
  // Whether this rank is the one, among those that hold the same values, to count and save them.
  bool is_primary(const Bucket& bucket, Placement placement) const;

  // Gives the trained parameters those moments, which start at zero and are saved in checkpoints.
  void declare_moments(const std::function<Moments(const Parameter&)>& moments_of);
  // Sets the moment of that name wherever it is kept, from its values in fp32.
  void load_moment(const RegionSource& source, const std::string& name);
  // Sets state that covers the shard, such as the master weights, wherever `source` has the weight.
  // cast_master() must follow.
  void load(const RegionSource& source, const std::string& state);
  // Comes once, when the frozen parameters have been loaded. They can't be loaded again.
  void settle_frozen();
  // Makes the values from the master weights, on every replica.
  void cast_master();
  // The second half of that alone, after an update that has written this rank's shard of the
  // values.
  void all_gather(Bucket& bucket);

  // Starts gathering a unit's values, so that open() finds them there.
  void prefetch(const Unit& unit);
  void open(const Unit& unit, bool with_gradients);
  void prepare_head(const Parameter* table) { held_.at(table)->prepare_head(backend_, arena_); }
  // `complete` says that nothing more will be added to the unit's gradients in this step.
  void close(const Unit& unit, bool with_gradients, bool complete = false);
  // Waits for the reductions whose memory is the arena's. Comes after each backward pass.
  void wait_for_reductions();
  // After this, each grad_shard holds its sum over all ranks.
  void finish_gradients();

 private:
  Tensor zeros(DType dtype, int64_t size, bool is_pinned);
  void start_gathering(Bucket& bucket);
  void allocate(Bucket& bucket, bool has_backward);
  void load_packed(const Bucket& bucket, const RegionSource& source);
  void reduce(Bucket& bucket, bool complete);

  Backend& backend_;
  Arena& arena_;
  const Groups& groups_;
  DType activation_type_;
  std::deque<Bucket> buckets_;
  std::unordered_map<const Unit*, std::vector<Bucket*>> buckets_of_;
  std::unordered_map<const Parameter*, DeviceParameter*> held_;

  struct Kept {
    Tensor values;
    int64_t version = -1;
  };
  std::unordered_map<const Derived*, Kept> derived_;
  int64_t version_ = 0;  // Counts the changes to the values.

  struct Reduction {
    Bucket* bucket;
    Tensor part;
    std::unique_ptr<Communicator::Request> request;
  };
  std::vector<Reduction> transient_;  // Of gradients in the arena.
  std::vector<Reduction> lasting_;
};

}  // namespace weft
