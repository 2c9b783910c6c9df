#include "train/reference_weights.h"

#include "core/units.h"

namespace weft {

ReferenceWeights::ReferenceWeights(Model& model) : model_(model) {
  Backend& backend = model.weights.backend();
  int64_t largest = 0;
  for (Bucket& bucket : model.weights.buckets()) {
    if (bucket.frozen) continue;
    copies_.emplace_back(&bucket, backend.allocate(bucket.value_shard.dtype, 1, bucket.shard_size));
    largest = std::max(largest, bucket.shard_size);
  }
  spare_ = backend.allocate(DType::kF32, 1, std::min(largest, 4 * kMiB));
}

void ReferenceWeights::keep() {
  for (const auto& [bucket, copy] : copies_)
    model_.weights.backend().run(ops::Copy{bucket->value_shard, copy});
}

void ReferenceWeights::swap() {
  Backend& backend = model_.weights.backend();
  for (const auto& [bucket, copy] : copies_) {
    if (const auto gathering = std::move(bucket->gathering)) gathering->wait();
    for (int64_t first = 0; first < copy.cols; first += spare_.cols) {
      const int64_t count = std::min(spare_.cols, copy.cols - first);
      const Tensor own = bucket->value_shard.slice_cols(first, count);
      const Tensor other = copy.slice_cols(first, count), spare = spare_.slice_cols(0, count);
      backend.run(ops::Copy{own, spare});
      backend.run(ops::Copy{other, own});
      backend.run(ops::Copy{spare, other});
    }
    model_.weights.all_gather(*bucket);
  }
}

}  // namespace weft
