#pragma once

#include "core/arena.h"
#include "ops/backend.h"
#include "parallel/groups.h"
#include "weights/bucket.h"

namespace weft {

// Holds a rank's weights, gradients and optimizer state, and does data parallelism's communication.
// A unit is opened before it is used, and closed after.
class ParameterStore {
 public:
  ParameterStore(Backend& backend, const Groups& groups, DType precision, std::deque<Unit>& units);

  std::deque<Bucket>& buckets() { return buckets_; }
  // Whether this rank is the one, among those that hold the same values, to count and save them.
  bool is_primary(const Bucket& bucket, Spread spread) const;

  // Both set the master weights; publish() must follow.
  void randomize(RandomKey key, const std::function<bool(const Parameter&)>& wanted);
  void load(const RegionSource& source, Tensor Bucket::* state = &Bucket::master);
  // Rounds the master weights for the products, and shares them.
  void publish();
  // The second half alone, after an update that has rounded them.
  void share(Bucket& bucket);

  // Starts gathering a unit's weights, so that open() finds them there.
  void prefetch(const Unit& unit, Arena& arena);
  void open(const Unit& unit, Arena& arena, bool with_gradients);
  // `complete` says that nothing more will be added to the unit's gradients in this step.
  void close(const Unit& unit, bool with_gradients, bool complete = false);
  // Waits for the reduction whose memory is the arena's. Comes after each backward pass.
  void settle();
  // After this, each grad_shard holds its sum over all ranks.
  void finish_gradients();

 private:
  std::span<Bucket* const> buckets_of(const Unit& unit) const { return by_unit_.at(&unit); }
  int zero_stage(const Bucket& bucket) const;
  void allocate(Bucket& bucket);
  void quantize(Bucket& bucket, Arena& arena);
  void reduce(Bucket& bucket, bool complete);

  Backend& backend_;
  const Groups& groups_;
  DType dtype_;
  bool in_fp8_;
  bool learns_ = false;
  std::deque<Bucket> buckets_;
  std::map<const Unit*, std::vector<Bucket*>> by_unit_;

  struct Reduction {
    Bucket* bucket;
    Tensor part;
    std::unique_ptr<Communicator::Request> request;
  };
  std::vector<Reduction> transient_;  // Of gradients in the arena.
  std::vector<Reduction> lasting_;
};

}  // namespace weft
