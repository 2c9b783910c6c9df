#include "weights/parameter_store.h"

#include <algorithm>
#include <utility>

namespace weft {
namespace {

Tensor take(Arena& arena, DType dtype, int64_t size) {
  return Tensor::over(arena.take(size * size_of(dtype)), dtype, 1, size);
}

Tensor view_of(const Tensor& state, const Bucket::Owned& owned) {
  return state.slice_cols(owned.offset, owned.region.size())
      .reshape(owned.region.rows, owned.region.cols);
}

// A backward pass multiplies by the transpose.
ops::Quantized fp8_room(const Parameter& p, bool learns,
                        const std::function<Memory(int64_t)>& take) {
  return {Tensor::over(take(p.size()), DType::kE4M3, p.rows, p.cols),
          learns ? Tensor::over(take(p.size()), DType::kE4M3, p.cols, p.rows) : Tensor(),
          Tensor::over(take(4), DType::kF32, 1, 1)};
}

}  // namespace

ParameterStore::ParameterStore(Backend& backend, const Groups& groups, DType precision,
                               std::deque<Unit>& units)
    : backend_(backend),
      groups_(groups),
      dtype_(storage_type(precision)),
      in_fp8_(is_fp8(precision)) {
  for (const Unit& unit : units)
    learns_ |= !std::ranges::all_of(unit.parameters, &Parameter::frozen);
  const Layout& layout = groups.place.layout;
  for (Unit& unit : units) {
    std::map<std::pair<bool, bool>, std::vector<Parameter*>> alike;
    for (Parameter& p : unit.parameters)
      alike[{p.frozen, p.is_expert && layout.ep > 1}].push_back(&p);
    std::vector<Bucket*>& own = by_unit_[&unit];
    for (const auto& [kind, parameters] : alike) {
      const auto [frozen, shared_out] = kind;
      own.push_back(&buckets_.emplace_back(parameters, unit,
                                           shared_out ? *groups.expert_dp : *groups.dp,
                                           layout.zero >= (frozen ? 3 : 1)));
      allocate(buckets_.back());
    }
  }
}

int ParameterStore::zero_stage(const Bucket& bucket) const {
  return bucket.shard_size < bucket.size ? groups_.place.layout.zero : 0;
}

bool ParameterStore::is_primary(const Bucket& bucket, Spread spread) const {
  return (zero_stage(bucket) > 0 || bucket.replicas->rank() == 0) &&
         (spread == Spread::kSplit || groups_.place.tp() == 0) &&
         bucket.unit->tie != Unit::Tie::kCopy;
}

void ParameterStore::allocate(Bucket& b) {
  const auto floats = [&](int64_t size) { return backend_.zeros(DType::kF32, 1, size); };
  if (zero_stage(b) < 3) b.values = backend_.zeros(dtype_, 1, b.size);
  b.rounded = b.values ? b.shard_of(b.values) : backend_.zeros(dtype_, 1, b.shard_size);
  b.master = b.frozen || dtype_ == DType::kF32 ? b.rounded : floats(b.shard_size);
  b.bind(&Parameter::value, b.values);
  for (const auto& [p, offset] : b.members) {
    if (!in_fp8_ || !p->suits_fp8) continue;
    const Tensor guesses = floats(3);
    p->guess = guesses.slice_cols(0, 1);
    p->input_guess = guesses.slice_cols(1, 1);
    p->gradient_guess = guesses.slice_cols(2, 1);
    if (b.values)
      p->fp8 = fp8_room(*p, learns_, [&](int64_t bytes) { return backend_.allocate(bytes); });
  }
  if (b.frozen) return;
  if (zero_stage(b) < 2) b.grads = floats(b.size);
  b.grad_shard = b.grads ? b.shard_of(b.grads) : floats(b.shard_size);
  b.mean = floats(b.shard_size);
  b.variance = floats(b.shard_size);
  b.bind(&Parameter::grad, b.grads);
}

void ParameterStore::randomize(RandomKey key, const std::function<bool(const Parameter&)>& wanted) {
  for (const Bucket& bucket : buckets_) {
    for (const Bucket::Owned& owned : bucket.owned()) {
      if (!wanted(*owned.parameter)) continue;
      const Tensor out = view_of(bucket.master, owned);
      if (owned.parameter->stddev == 0) {
        backend_.run(ops::Fill{out, owned.parameter->mean});
        continue;
      }
      const int64_t pitch = owned.weight->cols;
      backend_.run(ops::FillNormal{out, key.with(owned.region.name), owned.parameter->stddev,
                                   owned.region.row * pitch + owned.region.col, pitch});
    }
  }
}

void ParameterStore::load(const RegionSource& source, Tensor Bucket::* state) {
  for (const Bucket& bucket : buckets_) {
    for (const Bucket::Owned& owned : bucket.owned()) {
      if (!source.has(owned.region.name)) continue;
      const Tensor to = view_of(bucket.*state, owned);
      backend_.upload(source.read(owned.region, to.dtype), to);
    }
  }
}

void ParameterStore::publish() {
  for (Bucket& bucket : buckets_) {
    if (bucket.master.dtype != bucket.rounded.dtype) {
      backend_.run(ops::Copy{bucket.master, bucket.rounded});
    }
    share(bucket);
  }
}

void ParameterStore::share(Bucket& bucket) {
  bucket.is_quantized = false;
  if (zero_stage(bucket) == 0 || zero_stage(bucket) == 3) return;
  if (bucket.gathering) bucket.gathering->wait();
  bucket.gathering = bucket.replicas->start(comm::AllGather{bucket.rounded, bucket.values});
}

void ParameterStore::prefetch(const Unit& unit, Arena& arena) {
  for (Bucket* bucket : buckets_of(unit)) {
    if (bucket->values) continue;
    bucket->values = take(arena, dtype_, bucket->size);
    bucket->bind(&Parameter::value, bucket->values);
    bucket->gathering = bucket->replicas->start(comm::AllGather{bucket->rounded, bucket->values});
  }
}

void ParameterStore::open(const Unit& unit, Arena& arena, bool with_gradients) {
  prefetch(unit, arena);
  for (Bucket* bucket : buckets_of(unit)) {
    if (const auto gathering = std::move(bucket->gathering)) gathering->wait();
    if (in_fp8_ && !std::exchange(bucket->is_quantized, true)) quantize(*bucket, arena);
    if (!with_gradients || bucket->frozen || bucket->grads) continue;
    bucket->grads = take(arena, DType::kF32, bucket->size);
    bucket->bind(&Parameter::grad, bucket->grads);
    backend_.run(ops::Fill{bucket->grads});
  }
}

// Once after each update, so a frozen weight only once; under ZeRO-3, each time that it is
// gathered.
void ParameterStore::quantize(Bucket& bucket, Arena& arena) {
  for (const auto& [p, offset] : bucket.members) {
    if (!p->guess) continue;
    if (!p->fp8.values)
      p->fp8 = fp8_room(*p, learns_, [&](int64_t bytes) { return arena.take(bytes); });
    backend_.run(ops::Quantize{.in = p->value, .last_scale = p->guess, .out = p->fp8});
  }
}

void ParameterStore::close(const Unit& unit, bool with_gradients, bool complete) {
  if (with_gradients) settle();  // The last unit's reduction has had this one's backward to run in.
  for (Bucket* bucket : buckets_of(unit)) {
    if (zero_stage(*bucket) == 3) {
      bucket->bind(&Parameter::value, bucket->values = {});
      for (const auto& [p, offset] : bucket->members) p->fp8 = {};
      bucket->is_quantized = false;
    }
    if (with_gradients && !bucket->frozen) reduce(*bucket, complete);
  }
}

void ParameterStore::reduce(Bucket& bucket, bool complete) {
  const int stage = zero_stage(bucket);
  if (bucket.replicas->size() == 1 || (stage < 2 && !complete)) return;
  const Tensor part = bucket.shard_of(bucket.grads);
  auto request = stage == 0 ? bucket.replicas->start(comm::AllReduce{bucket.grads})
                            : bucket.replicas->start(comm::ReduceScatter{bucket.grads, part});
  (stage < 2 ? lasting_ : transient_).push_back({&bucket, part, std::move(request)});
  if (stage >= 2) bucket.bind(&Parameter::grad, bucket.grads = {});
}

void ParameterStore::settle() {
  for (const Reduction& reduction : std::exchange(transient_, {})) {
    reduction.request->wait();
    backend_.run(ops::Copy{reduction.part, reduction.bucket->grad_shard, true});
  }
}

void ParameterStore::finish_gradients() {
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
      if (span.spread != Spread::kPartial) continue;
      groups_.tp->run(comm::AllReduce{bucket.grad_shard.slice_cols(span.offset, span.size)});
    }
    if (bucket.unit->tie != Unit::Tie::kNone) groups_.ends->run(comm::AllReduce{bucket.grad_shard});
  }
}

}  // namespace weft
