#include "train/start_weights.h"

#include "pretrained/rounding.h"

namespace weft {

void set_start_weights(ParameterStore& store, const RegionSource& stored, uint64_t seed) {
  store.randomize({seed}, [&](const Parameter& parameter) {
    return !stored.has(parameter.pieces[0].weight.name);
  });
  // A frozen weight has no fp32 copy, so the rounding here must keep what a fine-tune put into it.
  std::vector<Weight> narrowed;
  for (const Bucket& bucket : store.buckets()) {
    if (bucket.master.dtype == DType::kF32) continue;
    for (const Bucket::Owned& owned : bucket.owned()) {
      const std::string& name = owned.region.name;
      if (stored.has(name) && stored.dtype_of(name) == DType::kF32)
        narrowed.push_back(*owned.weight);
    }
  }
  store.load(rounded_keeping_updates(stored, narrowed, DType::kBF16, 0));
}

RegionSource start_weights(const TrainerSettings& settings, const RegionSource& stored,
                           uint64_t seed) {
  RegionSource all = stored;
  const Decoder whole(settings.model, settings.lora, {}, true);
  for (const Unit& unit : whole.units()) {
    for (const Parameter& parameter : unit.parameters) {
      for (const Piece& piece : parameter.pieces) {
        if (all.has(piece.weight.name)) continue;
        all.add(piece.weight.whole(),
                [weight = piece.weight, mean = parameter.mean, stddev = parameter.stddev, seed] {
                  const RandomKey key = RandomKey{seed}.with(weight.name);
                  Tensor values = Tensor::on_host(DType::kF32, weight.rows, weight.cols);
                  for (int64_t i = 0; i < values.size(); ++i)
                    values.data<float>()[i] = mean + stddev * key.normal(i);
                  return values;
                });
      }
    }
  }
  return all;
}

}  // namespace weft
