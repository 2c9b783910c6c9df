#include "pretrained/bitsandbytes.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "ops/unpack.h"

namespace weft {
namespace {

constexpr std::string_view kState = ".quant_state.bitsandbytes__";

// The tensors that one weight is stored as, which are named NAME, NAME.absmax and so on.
class StoredParts {
 public:
  StoredParts(PlainTensors& tensors, std::string name, Path file)
      : tensors_(tensors), name_(std::move(name)), file_(std::move(file)) {}

  StoredTensor take(const std::string& suffix, int64_t bytes, std::string_view dtype = "") {
    auto part = tensors_.extract(name_ + suffix);
    if (!part || part.mapped().stored.bytes().size() != bytes ||
        (!dtype.empty() && part.mapped().stored.dtype_name != dtype)) {
      refuse("{}: `{}{}` {} what its quant_state calls for. Download the model again.",
             file_.string(), name_, suffix, part ? "is not" : "is missing, and is");
    }
    return std::move(part.mapped().stored);
  }
  StoredTensor take_floats(const std::string& suffix, int64_t count) {
    return take(suffix, count * size_of(DType::kF32), "F32");
  }

 private:
  PlainTensors& tensors_;
  std::string name_;
  Path file_;
};

PlainTensor take_packed(PlainTensors& tensors, const std::string& name, const StoredTensor& stored,
                        const Packing& packing) {
  const std::string place = fmt::format("{}: `{}`", stored.file.string(), stored.name);
  const Tensor text = stored.bytes();
  const Settings state(parse_json({text.data<char>(), static_cast<size_t>(text.size())}, place),
                       place);
  const std::vector<int32_t> shape = state.integers("shape");
  if (shape.size() != 2 || std::ranges::min(shape) < 1)
    state.reject("shape", "and should be that of a matrix");
  if (state.size("blocksize") != packing.block)
    state.reject("blocksize", fmt::format("and weft reads blocks of {}", packing.block));
  if (state.has("nested_offset") != packing.is_double_quantized)
    refuse("{} doesn't fit `bnb_4bit_use_double_quant` in config.json.", place);

  PackedMatrix matrix{shape[0], shape[1], packing};
  StoredParts parts(tensors, name, stored.file);
  const StoredTensor codes = parts.take("", ceil_div(matrix.rows * matrix.cols, 2));
  matrix.levels = to_floats(parts.take_floats(".quant_map", ops::Unpack::kLevels).tensor());
  StoredTensor scales;
  if (packing.is_double_quantized) {
    if (state.size("nested_blocksize") != ops::Unpack::kGroupBlocks)
      state.reject("nested_blocksize", "and weft reads groups of 256");
    matrix.offset = static_cast<float>(state.number("nested_offset"));
    matrix.scale_codes = parts.take(".absmax", matrix.blocks(), "U8").bytes();
    matrix.scale_levels =
        to_floats(parts.take_floats(".nested_quant_map", ops::Unpack::kScaleLevels).tensor());
    scales =
        parts.take_floats(".nested_absmax", ceil_div(matrix.blocks(), ops::Unpack::kGroupBlocks));
  } else {
    scales = parts.take_floats(".absmax", matrix.blocks());
  }

  const auto packed = [matrix, codes, scales] {
    auto whole = std::make_shared<PackedMatrix>(matrix);
    whole->codes = released_after_use(codes.bytes());
    whole->scales = to_floats(released_after_use(scales.tensor()));
    return std::shared_ptr<const PackedMatrix>(std::move(whole));
  };
  return {
      codes,
      {matrix.rows, matrix.cols},
      [packed](const Window& w) { return packed()->values(w.row, w.col, w.rows, w.cols, w.step); },
      packed};
}

}  // namespace

Packing bitsandbytes_packing(const Settings& quantization) {
  if (!quantization.flag("load_in_4bit", quantization.flag("_load_in_4bit", false)))
    quantization.reject("quant_method",
                        "in eight bits, and weft reads its four. Use the unquantized model");
  return {kNf4Packing.block, quantization.flag("bnb_4bit_use_double_quant", false)};
}

void read_bitsandbytes(PlainTensors& tensors, const Settings& quantization) {
  const Packing packing = bitsandbytes_packing(quantization);
  std::vector<StoredTensor> states;
  for (const auto& [name, tensor] : tensors) {
    if (name.find(kState) != std::string::npos) states.push_back(tensor.stored);
  }
  for (const StoredTensor& state : states) {
    const std::string name = state.name.substr(0, state.name.find(kState));
    tensors.erase(state.name);
    PlainTensor packed = take_packed(tensors, name, state, packing);
    tensors[name] = std::move(packed);
  }
}

}  // namespace weft
