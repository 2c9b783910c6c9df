#include "pretrained/quantizing.h"

#include <mutex>

#include "model/decoder.h"

namespace weft {
namespace {

// A matrix is often read in several parts, one after another.
class Nf4Cache {
 public:
  explicit Nf4Cache(RegionSource plain) : plain_(std::move(plain)) {}

  std::shared_ptr<const PackedMatrix> operator()(const Weight& weight) {
    const std::lock_guard lock(mutex_);
    if (name_ != weight.name) {
      last_ =
          std::make_shared<PackedMatrix>(quantize_nf4(plain_.read(weight.whole(), DType::kF32)));
      name_ = weight.name;
    }
    return last_;
  }

 private:
  RegionSource plain_;
  std::mutex mutex_;
  std::string name_;
  std::shared_ptr<const PackedMatrix> last_;
};

}  // namespace

RegionSource in_nf4(const RegionSource& source, const ModelConfig& config, const Lora& lora) {
  const auto cache = std::make_shared<Nf4Cache>(source);
  RegionSource result = source;
  const Decoder whole(config, {}, {}, false);
  for (const Unit& unit : whole.units()) {
    for (const Parameter& parameter : unit.parameters) {
      for (const Piece& piece : parameter.pieces) {
        if (!parameter.may_be_packed || lora.saves(piece.weight)) continue;
        result.add_packed(piece.weight.whole(),
                          [cache, weight = piece.weight] { return (*cache)(weight); });
      }
    }
  }
  return result;
}

}  // namespace weft
