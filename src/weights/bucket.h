#pragma once

#include <map>

#include "comm/communicator.h"
#include "weights/format.h"
#include "weights/moments.h"

namespace weft {

// Where one kind of a bucket's tensors lives between uses.
enum class Home : uint8_t {
  kEveryReplica,  // Whole, on each data-parallel rank's device.
  kSharded,       // An equal shard on each.
};

struct Homes {
  Home state, grads, values;
  // Whether this rank's part of them is in pinned memory.
  bool pins_state = false, pins_values = false;

  // Whether the whole values stay on the device. Otherwise they pass through the arena.
  bool keeps_values() const { return values != Home::kSharded && !pins_values; }

  // ZeRO shards the optimizer's state from stage 1, the gradients from 2, and the values at 3.
  static Homes under_zero(int stage) {
    const auto from = [&](int first) {
      return stage >= first ? Home::kSharded : Home::kEveryReplica;
    };
    return {from(1), from(2), from(3)};
  }
};

// The parameters of a unit that are stored alike, laid out in one flat run. If the state is
// sharded, each replica owns an equal shard of the run. Otherwise the shard is all of it.
struct Bucket {
  struct Member {
    const Parameter* parameter;
    int64_t offset, size;
    std::unique_ptr<DeviceParameter> held;
    Moments moments = Moments::kNone;
  };
  // A stretch of the shard that the optimizer treats alike. Offsets count from the shard's start.
  struct Span {
    int64_t offset, size;
    bool decays;
    Placement placement;
    Moments moments;
    int64_t slot;  // Where it starts among the shard's values that keep such moments.

    Tensor of(const Tensor& shard) const { return shard.slice_cols(offset, size); }
  };
  // A rectangle of a weight that lies, row after row, in the shard.
  struct Owned {
    Region region;
    int64_t offset;
    const Parameter* parameter;
    const Weight* weight;

    Tensor of(const Tensor& shard) const {
      return shard.slice_cols(offset, region.size()).reshape(region.rows, region.cols);
    }
  };

  using State = std::map<std::string, Tensor>;

  // Lays the parameters out, and allocates nothing.
  Bucket(std::vector<const Parameter*> parameters, const Unit& owner, Communicator& group,
         Format how, Homes where);

  std::vector<Span> spans() const;
  std::vector<Owned> owned() const;                  // None if the values are packed.
  std::vector<Owned> owned(const Span& span) const;  // Their offsets count from the span's start.
  // The span's part of `state`.
  State state_of(const Span& span) const;
  // The span's values, which an update must write too. Absent if they are the master weights.
  Tensor compute_weights(const Span& span) const {
    return value_shard.dtype == DType::kF32 ? Tensor() : span.of(value_shard);
  }
  bool is_packed() const { return format.packed_size != nullptr; }
  Tensor shard_of(const Tensor& whole) const { return whole.slice_cols(shard_start, shard_size); }
  const Tensor& master() const { return state.at(kMasterWeights); }
  // Each points the members into a whole run, or at nothing.
  void set_values(const Tensor& whole);
  void set_grads(const Tensor& whole);
  // To be called once all of `grads` is zero again.
  void note_cleared_grads();

  const Unit* unit;
  Communicator* replicas;
  Format format;
  Homes homes;
  bool frozen;
  std::vector<Member> members;
  int64_t size = 0;
  int64_t shard_start = 0, shard_size = 0;

  // [1, size]. One that is sharded or offloaded is absent between uses.
  Tensor values, grads;
  // [1, shard_size]
  Tensor value_shard, grad_shard;
  // One row each, by name: the shard's master weights, and the moments of the spans that keep them.
  // In fp32 and in a frozen bucket, the master weights are `value_shard` itself.
  State state;

  std::unique_ptr<Awaitable> gathering;
  bool is_prepared = false;  // The members have seen the current values.
};

}  // namespace weft
