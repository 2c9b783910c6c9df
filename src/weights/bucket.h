#pragma once

#include "comm/communicator.h"
#include "weights/parameter.h"

namespace weft {

// The parameters of a unit that are stored alike, laid out in one flat run. Under ZeRO each of the
// replicas owns an equal shard of the run; otherwise the shard is all of it.
struct Bucket {
  struct Member {
    Parameter* parameter;
    int64_t offset;
  };
  // A stretch of the shard that the optimizer treats alike. Offsets count from the shard's start.
  struct Span {
    int64_t offset, size;
    bool decays;
    Spread spread;
  };
  // A rectangle of a weight that lies, row after row, in the shard.
  struct Owned {
    Region region;
    int64_t offset;
    const Parameter* parameter;
    const Weight* weight;
  };

  Bucket(std::vector<Parameter*> parameters, const Unit& owner, Communicator& group, bool sharded);

  std::vector<Span> spans() const;
  std::vector<Owned> owned() const;
  Tensor shard_of(const Tensor& whole) const { return whole.slice_cols(shard_start, shard_size); }
  // Points the parameters' `field` into `whole`, or at nothing.
  void bind(Tensor Parameter::* field, const Tensor& whole) const;

  const Unit* unit;
  Communicator* replicas;
  bool frozen;
  std::vector<Member> members;
  int64_t size = 0;
  int64_t shard_start = 0, shard_size = 0;

  // [1, size]. Absent between uses under ZeRO-3 (values) and from ZeRO-2 (grads).
  Tensor values, grads;
  // [1, shard_size]. `master` is `rounded` itself in fp32, and in a frozen bucket.
  Tensor rounded, master, grad_shard, mean, variance;
  std::unique_ptr<Communicator::Request> gathering;
  bool is_quantized = false;  // Its parameters' fp8 copies are up to date.
};

}  // namespace weft
