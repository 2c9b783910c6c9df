#include "pretrained/gguf/precision.h"

#include <algorithm>

#include "core/log.h"
#include "formats/gguf_blocks.h"

namespace weft {
namespace {

// Each k-quant, and the type of 32-value blocks that stands in for it.
const std::map<GgufType, GgufType> kStandIns = {{GgufType::kQ4_K, GgufType::kQ5_0},
                                                {GgufType::kQ5_K, GgufType::kQ5_1},
                                                {GgufType::kQ6_K, GgufType::kQ8_0}};

// The first and last eighths, and every third in between.
bool gets_more_bits(int64_t index, int64_t count) {
  return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

GgufType fitting(GgufType type, int64_t columns) {
  const auto fits = [&] {
    const GgufBlockFormat* blocks = block_format_of(type);
    return blocks == nullptr || columns % blocks->values == 0;
  };
  if (!fits() && kStandIns.contains(type)) {
    note_once("matrices whose rows aren't whole blocks of 256 get more bits, as in llama-quantize");
    type = kStandIns.at(type);
  }
  if (fits()) return type;
  note_once("matrices whose rows aren't whole blocks of 32 are written in fp16");
  return GgufType::kF16;
}

}  // namespace

std::vector<GgufType> tensor_types(const GgufModel& model, GgufType usual) {
  const auto makes_values = [](const auto& tensor) {
    return tensor.first.ends_with(".attn_v.weight") || tensor.first.ends_with(".attn_qkv.weight");
  };
  const auto& tensors = model.tensors();
  const bool has_head =
      std::ranges::any_of(tensors, [](auto& t) { return t.first == "output.weight"; });
  const int64_t all_values = std::ranges::count_if(tensors, makes_values);
  int64_t values_so_far = 0;
  std::vector<GgufType> types;
  types.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    const auto& [name, values] = tensor;
    bool matters = name == (has_head ? "output.weight" : "token_embd.weight");
    if (makes_values(tensor)) matters = gets_more_bits(values_so_far++, all_values);
    if (name.find(".ffn_down") != std::string::npos) {
      matters = gets_more_bits(std::stoll(name.substr(name.find('.') + 1)),
                               std::ssize(model.config.layers));
    }
    const GgufType wanted = matters && kStandIns.contains(usual) ? GgufType::kQ6_K : usual;
    types.push_back(values.stays_fp32 ? GgufType::kF32 : fitting(wanted, values.shape.back()));
  }
  return types;
}

uint32_t file_type_of(GgufType usual) {
  static const std::map<GgufType, uint32_t> kFileTypes = {
      {GgufType::kF32, 0},   {GgufType::kF16, 1},   {GgufType::kQ8_0, 7}, {GgufType::kQ4_K, 15},
      {GgufType::kQ5_K, 17}, {GgufType::kQ6_K, 18}, {GgufType::kBF16, 32}};
  return kFileTypes.at(usual);
}

}  // namespace weft
