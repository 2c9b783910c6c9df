// Checkpoints that Transformers saved in bitsandbytes' four bits, NF4 or FP4. A weight's parts are
// named NAME, NAME.absmax and so on.

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "pretrained/quantized/method.h"

namespace weft {
namespace {

Packing four_bit_packing(const Settings& quantization) {
  if (!quantization.flag("load_in_4bit", quantization.flag("_load_in_4bit", false)))
    quantization.reject("quant_method",
                        "in eight bits, and weft reads its four. Use the unquantized model");
  Packing packing = kNf4Packing;
  if (!quantization.flag("bnb_4bit_use_double_quant", false))
    packing.scales = Packing::Scales::kF32;
  return packing;
}

Packing bitsandbytes_packing(const Settings& quantization, const std::string& module) {
  const Packing packing = four_bit_packing(quantization);
  return names_module(quantization, "llm_int8_skip_modules", module) ? Packing() : packing;
}

PlainTensor take_four_bits(StoredParts parts, const Packing& packing, const LastPacked& last) {
  const StoredTensor& stored = parts.first();
  const std::string place = fmt::format("{}: `{}`", stored.file.string(), stored.name);
  const Tensor text = stored.bytes();
  const Settings state(parse_json({text.data<char>(), static_cast<size_t>(text.size())}, place),
                       place);
  const std::vector<int32_t> shape = state.integers("shape");
  if (shape.size() != 2 || std::ranges::min(shape) < 1)
    state.reject("shape", "and should be that of a matrix");
  if (state.size("blocksize") != packing.block)
    state.reject("blocksize", fmt::format("and weft reads blocks of {}", packing.block));
  const bool is_nested = packing.scales == Packing::Scales::kNested;
  if (state.has("nested_offset") != is_nested)
    refuse("{} doesn't fit `bnb_4bit_use_double_quant` in config.json.", place);

  const auto take_floats = [&](const std::string& suffix, int64_t count) {
    return to_floats(parts.take(suffix, "F32", {count}).tensor());
  };
  PackedMatrix matrix{shape[0], shape[1], packing};
  const int64_t count = matrix.rows * matrix.cols, blocks = ceil_div(count, packing.block);
  const StoredTensor codes = parts.take("");  // Its bytes may be typed as anything.
  parts.require(codes.bytes().size() == packing.code_bytes(count), codes);
  const StoredTensor scales = parts.take(".absmax", is_nested ? "U8" : "F32", {blocks});
  matrix.levels = take_floats(".quant_map", Packing::kLevels);
  if (is_nested) {
    if (state.size("nested_blocksize") != Packing::kNestedBlocks)
      state.reject("nested_blocksize", "and weft reads groups of 256");
    matrix.offset = static_cast<float>(state.number("nested_offset"));
    matrix.scale_levels = take_floats(".nested_quant_map", Packing::kScaleLevels);
    matrix.factors = take_floats(".nested_absmax", ceil_div(blocks, Packing::kNestedBlocks));
  }

  PlainTensor tensor = mapped_tensor(matrix, {matrix.rows, matrix.cols}, codes, scales);
  // These files have the first of two codes in a byte's high half.
  tensor.packed = last.keeping([fetch = tensor.packed] {
    PackedMatrix whole = *fetch();
    whole.codes = converted(whole.codes, whole.codes.dtype);
    for (uint8_t& pair : std::span(whole.codes.data<uint8_t>(), whole.codes.size()))
      pair = std::rotl(pair, 4);
    return whole;
  });
  return tensor;
}

void read_bitsandbytes(PlainTensors& tensors, const Settings& quantization) {
  const Packing packing = four_bit_packing(quantization);
  const LastPacked last;
  for (const char* state : {".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"}) {
    for (const std::string& name : stems_of(tensors, state)) {
      PlainTensor weight = take_four_bits({tensors, name, state}, packing, last);
      tensors[name] = std::move(weight);
    }
  }
}

}  // namespace

const QuantizationMethod kBitsandbytes{"bitsandbytes", bitsandbytes_packing, read_bitsandbytes};

}  // namespace weft
