#include "pretrained/quantizing.h"

#include "model/decoder.h"
#include "weights/quantizers.h"

namespace weft {

Packing packing_for(Quantize quantize) {
  if (quantize == Quantize::kNone) return {};
  return quantize == Quantize::kNf4 ? kNf4Packing : kFp8Packing;
}

std::vector<Weight> packable_weights(const ModelConfig& config) {
  std::vector<Weight> weights;
  const Decoder whole(config, {}, {}, false);
  for (const Unit& unit : whole.units()) {
    for (const Parameter& parameter : unit.parameters) {
      for (const Piece& piece : parameter.pieces) {
        if (parameter.may_be_packed &&
            (weights.empty() || weights.back().name != piece.weight.name))
          weights.push_back(piece.weight);
      }
    }
  }
  return weights;
}

RegionSource quantized(const RegionSource& source, Quantize how, const ModelConfig& config,
                       const Lora& lora) {
  const auto round = how == Quantize::kNf4 ? quantize_nf4 : quantize_fp8;
  const auto plain = std::make_shared<const RegionSource>(source);
  const LastPacked last;
  RegionSource result = source;
  for (const Weight& weight : packable_weights(config)) {
    if (lora.saves(weight)) continue;
    result.add_packed(weight.whole(), packing_for(how), last.keeping([=] {
      return round(plain->read(weight.whole(), DType::kF32));
    }));
  }
  return result;
}

}  // namespace weft
