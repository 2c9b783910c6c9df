// The weights during a step: gathering sharded or offloaded values, and reducing gradients over the
// replicas.

#include <utility>

#include "weights/weights.h"

namespace weft {
namespace {

Tensor take_run(Arena& arena, DType dtype, int64_t size) {
  return Tensor::over(arena.take(size * size_of(dtype)), dtype, 1, size);
}

}  // namespace

void Weights::start_gathering(Bucket& bucket) {
  const Tensor &part = bucket.value_shard, &whole = bucket.values;
  bucket.gathering = bucket.homes.state == Home::kSharded
                         ? bucket.replicas->start(comm::AllGather{part, whole})
                         : backend_.start_copy(part, whole, Backend::Toward::kDevice);
}

void Weights::all_gather(Bucket& bucket) {
  ++version_;
  bucket.is_prepared = false;
  if (bucket.homes.state == bucket.homes.values)
    return;  // Each rank has updated all that it holds.
  if (bucket.gathering) bucket.gathering->wait();
  start_gathering(bucket);
}

void Weights::prefetch(const Unit& unit) {
  for (Bucket* bucket : buckets_of_.at(&unit)) {
    if (bucket->values) continue;
    bucket->set_values(take_run(arena_, bucket->format.storage, bucket->size));
    start_gathering(*bucket);
  }
}

void Weights::open(const Unit& unit, bool with_gradients) {
  prefetch(unit);
  for (Bucket* bucket : buckets_of_.at(&unit)) {
    if (const auto gathering = std::move(bucket->gathering)) gathering->wait();
    if (!std::exchange(bucket->is_prepared, true)) {
      for (Bucket::Member& member : bucket->members) member.held->prepare(backend_, arena_);
    }
    if (!with_gradients || bucket->frozen || bucket->grads) continue;
    bucket->set_grads(take_run(arena_, DType::kF32, bucket->size));
    backend_.run(ops::Fill{bucket->grads});
    bucket->note_cleared_grads();
  }
}

void Weights::close(const Unit& unit, bool with_gradients, bool complete) {
  // The previous unit's reduction has had this one's backward to run in.
  if (with_gradients) wait_for_reductions();
  for (Bucket* bucket : buckets_of_.at(&unit)) {
    if (!bucket->homes.keeps_values()) {
      bucket->set_values({});
      for (Bucket::Member& member : bucket->members) member.held->release();
      bucket->is_prepared = false;
    }
    if (with_gradients && !bucket->frozen) reduce(*bucket, complete);
  }
}

// Whole gradients add up over the micro-batches, and are reduced once. Sharded ones are reduced
// after each.
void Weights::reduce(Bucket& bucket, bool complete) {
  const bool is_transient = bucket.homes.grads == Home::kSharded;
  if (bucket.replicas->size() == 1 || !(is_transient || complete)) return;
  const Tensor part = bucket.shard_of(bucket.grads);
  auto request = bucket.homes.state == Home::kSharded
                     ? bucket.replicas->start(comm::ReduceScatter{bucket.grads, part})
                     : bucket.replicas->start(comm::AllReduce{bucket.grads});
  (is_transient ? transient_ : lasting_).push_back({&bucket, part, std::move(request)});
  if (is_transient) bucket.set_grads({});
}

void Weights::wait_for_reductions() {
  for (const Reduction& reduction : std::exchange(transient_, {})) {
    reduction.request->wait();
    backend_.run(ops::Copy{reduction.part, reduction.bucket->grad_shard, true});
  }
}

void Weights::finish_gradients() {
  for (const auto& [bucket, part, request] : std::exchange(lasting_, {})) {
    request->wait();
    // The optimizer clears only the shard.
    const int64_t end = bucket->shard_start + bucket->shard_size;
    for (const Tensor& rest : {bucket->grads.slice_cols(0, bucket->shard_start),
                               bucket->grads.slice_cols(end, bucket->size - end)}) {
      if (rest) backend_.run(ops::Fill{rest});
    }
  }
  for (const Bucket& bucket : buckets_) {
    if (bucket.frozen) continue;
    for (const Bucket::Span& span : bucket.spans()) {
      if (span.placement == Placement::kPartial)
        groups_.tp->run(comm::AllReduce{span.of(bucket.grad_shard)});
    }
    if (bucket.unit->tie != Unit::Tie::kNone) groups_.ends->run(comm::AllReduce{bucket.grad_shard});
  }
}

}  // namespace weft
