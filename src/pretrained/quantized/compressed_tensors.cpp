// The format of llm-compressor: integers of 4 or 8 bits, e4m3, NVFP4 and MXFP4. A module has
// `weight` or `weight_packed`, and `weight_scale`.

#include <nlohmann/json.hpp>

#include "pretrained/quantized/method.h"

namespace weft {
namespace {

// How one of the `config_groups` quantizes its weights.
struct CompressionScheme {
  Settings group;
  int64_t bits = 0;
  bool is_float = false, is_symmetric = true, is_reordered = false;
  int64_t tile_rows = 1, tile_cols = -1;  // Of what shares a scale. -1 is all.

  explicit CompressionScheme(const Settings& json) : group(json) {
    const Settings weights = json.section("weights");
    bits = weights.size("num_bits", 8);
    if (bits != 4 && bits != 8) weights.reject("num_bits", "and weft reads 4 and 8");
    const std::string type = weights.text("type", "int");
    if (type != "int" && type != "float") weights.reject("type", "and weft reads int and float");
    is_float = type == "float";
    is_symmetric = weights.flag("symmetric", true);
    if (is_float && !is_symmetric) weights.reject("symmetric", "and weft's floats are symmetric");
    const Json order = weights.json().value("actorder", Json());
    is_reordered = order == "group" || order == "dynamic" || order == true;

    const std::string strategy = weights.text("strategy");
    if (strategy == "tensor") {
      tile_rows = -1;
    } else if (strategy == "group" || strategy == "tensor_group") {
      tile_cols = weights.size("group_size");
    } else if (strategy == "block") {
      const std::vector<int32_t> tile = weights.integers("block_structure");
      if (tile.size() != 2 || std::ranges::min(tile) < 1)
        weights.reject("block_structure", "and should be two sizes");
      tile_rows = tile[0];
      tile_cols = tile[1];
    } else if (strategy != "channel") {
      weights.reject("strategy", "and weft reads tensor, channel, group, tensor_group and block");
    }
  }

  Packing packing(int64_t cols) const {
    using enum Packing::Codes;
    return {block_for(tile_cols, cols),
            bits == 4  ? kFourBits
            : is_float ? kE4M3
                       : kInt8,
            bits == 4 && is_float ? Packing::Scales::kCoded : Packing::Scales::kBF16,
            !is_symmetric};
  }
};

void require_known_format(const Settings& json) {
  constexpr std::string_view kFormats[] = {
      "pack-quantized",       "int-quantized",        "float-quantized", "naive-quantized",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"};
  if (!json.has("format") || std::ranges::count(kFormats, json.text("format")) > 0) return;
  json.reject("format", "which weft doesn't read. Use the unquantized model");
}

std::vector<CompressionScheme> compression_schemes(const Settings& quantization) {
  require_known_format(quantization);
  if (quantization.is_set("transform_config"))
    quantization.reject("transform_config", "and weft doesn't rotate activations");
  const Settings sparsity = quantization.section("sparsity_config");
  if (sparsity.text("format", "dense") != "dense")
    sparsity.reject("format", "and weft reads only dense weights");
  std::vector<CompressionScheme> schemes;
  const Settings groups = quantization.section("config_groups");
  for (const std::string& name : groups.keys()) {
    const Settings group = groups.section(name);
    if (!group.has("weights")) continue;
    require_known_format(group);
    schemes.emplace_back(group);
  }
  return schemes;
}

// A group that names the module comes before one for all of class Linear.
Packing compressed_packing(const Settings& quantization, const std::string& module) {
  const std::vector<CompressionScheme> schemes = compression_schemes(quantization);
  if (names_module(quantization, "ignore", module)) return {};
  for (const std::string& target : {module, std::string("Linear")}) {
    for (const CompressionScheme& scheme : schemes) {
      if (!names_module(scheme.group, "targets", target)) continue;
      Packing packing = scheme.packing(INT64_MAX);
      packing.is_reordered = scheme.is_reordered;
      return packing;
    }
  }
  return {};
}

// One module's tensors. Their types and shapes say which scheme it has.
class CompressedModule {
 public:
  CompressedModule(PlainTensors& tensors, const std::string& module)
      : parts_(tensors, module, ".weight_scale"),
        scales_(parts_.first()),
        is_packed_(parts_.has(".weight_packed")),
        codes_(parts_.take(is_packed_ ? ".weight_packed" : ".weight")) {
    const std::string& type = codes_.dtype_name;
    is_float_ = type == (is_packed_ ? "U8" : "F8_E4M3");
    parts_.require((is_float_ || type == (is_packed_ ? "I32" : "I8")) && codes_.shape.size() == 2,
                   codes_);
    rows_ = codes_.shape[0];
    cols_ = codes_.shape[1] * (type == "U8" ? 2 : 1);
    if (type != "I32") return;
    const StoredTensor shape = parts_.take(".weight_shape");
    parts_.require(shape.shape == std::vector<int64_t>{2} &&
                       (shape.dtype_name == "I64" || shape.dtype_name == "I32"),
                   shape);
    const Tensor sizes = shape.bytes();
    cols_ = 0;
    std::memcpy(&cols_, sizes.data<std::byte>() + sizes.size() / 2, sizes.size() / 2);
    parts_.require(cols_ == 4 * codes_.shape[1] || cols_ == 8 * codes_.shape[1], codes_);
  }

  PlainTensor read(const std::vector<CompressionScheme>& schemes, const LastPacked& last) {
    const auto scheme = std::ranges::find_if(schemes, [&](const auto& s) { return fits(s); });
    parts_.require(scheme != schemes.end(), scales_);
    PackedMatrix matrix = matrix_under(*scheme);
    // Integers of four bits that aren't packed take a byte each.
    if (codes_.dtype_name == "I8") matrix.packing.codes = Packing::Codes::kInt8;
    matrix.levels = is_float_ ? fp4_levels() : int4_levels();
    parts_.set_scale_type(matrix, scales_);
    parts_.take_column_blocks(matrix, ".weight_g_idx");
    if (scales_.dtype_name == "F8_E4M3" || parts_.has(".weight_global_scale"))
      divide_scales(matrix);
    const StoredTensor zeros = take_zeros(matrix);
    PlainTensor mapped = mapped_tensor(matrix, {rows_, cols_}, codes_, scales_);
    const bool has_offset_bytes = is_packed_ && bits() == 8;
    if (!matrix.packing.has_zeros && !has_offset_bytes) return mapped;
    return {codes_, mapped.shape, matrix.packing,
            last.keeping([fetch = mapped.packed, zeros, has_offset_bytes, bits = bits()] {
              PackedMatrix whole = *fetch();
              if (has_offset_bytes) {
                whole.codes = gathered_codes(whole, {whole.codes, bits}, [&](int64_t r, int64_t c) {
                  return r * whole.cols + c;
                });
              }
              if (whole.packing.has_zeros) whole.zeros = zero_bytes(whole, zeros, bits);
              return whole;
            })};
  }

 private:
  int64_t bits() const { return codes_.bytes().size() / rows_ * 8 / cols_; }

  PackedMatrix matrix_under(const CompressionScheme& scheme) const {
    return {.rows = rows_,
            .cols = cols_,
            .packing = scheme.packing(cols_),
            .tile_rows = scheme.tile_rows < 0 ? rows_ : scheme.tile_rows,
            .height = rows_};
  }

  bool fits(const CompressionScheme& scheme) const {
    const PackedMatrix matrix = matrix_under(scheme);
    std::vector<int64_t> grid = scales_.shape;
    grid.resize(std::max<size_t>(grid.size(), 2), 1);
    return scheme.is_float == is_float_ && (scheme.bits == bits() || codes_.dtype_name == "I8") &&
           (scheme.is_symmetric || parts_.has(".weight_zero_point")) &&
           grid == std::vector{ceil_div(rows_, matrix.tile_rows), matrix.row_blocks()};
  }

  // NVFP4's scales are divided by one for the whole matrix.
  void divide_scales(PackedMatrix& matrix) {
    const StoredTensor global = parts_.take(".weight_global_scale");
    parts_.require(global.tensor().size() == 1 && !matrix.scale_levels.empty(), global);
    const float divisor = to_floats(global.tensor())[0];
    for (float& level : matrix.scale_levels) level /= divisor;
  }

  // Zero points are int8, or words that each have those of neighbouring rows. Those that older
  // files have under a symmetric scheme are all zero.
  StoredTensor take_zeros(PackedMatrix& matrix) {
    matrix.packing.has_zeros = !is_float_ && parts_.has(".weight_zero_point");
    if (!parts_.has(".weight_zero_point")) return {};
    StoredTensor zeros = parts_.take(".weight_zero_point");
    const std::vector<int64_t> words = {ceil_div(rows_ * bits(), 32), matrix.row_blocks()};
    parts_.require(is_float_ || (zeros.dtype_name == "I8" && zeros.shape == scales_.shape) ||
                       (zeros.dtype_name == "I32" && zeros.shape == words && matrix.tile_rows == 1),
                   zeros);
    return zeros;
  }

  static Tensor zero_bytes(const PackedMatrix& matrix, const StoredTensor& stored, int64_t bits) {
    Tensor bytes = released_after_use(stored.bytes());
    if (stored.dtype_name == "I8") return bytes;
    const StoredIntegers zeros(bytes, bits);
    const int64_t groups = matrix.row_blocks(), per_word = zeros.per_word();
    return gathered<int8_t>(matrix.rows, groups, [&](int64_t r, int64_t g) {
      return zeros.centred((r / per_word * groups + g) * per_word + r % per_word);
    });
  }

  StoredParts parts_;
  StoredTensor scales_;
  bool is_packed_;
  StoredTensor codes_;
  bool is_float_ = false;
  int64_t rows_ = 0, cols_ = 0;
};

void read_compressed(PlainTensors& tensors, const Settings& quantization) {
  const std::vector<CompressionScheme> schemes = compression_schemes(quantization);
  const LastPacked last;
  for (const std::string& module : stems_of(tensors, ".weight_scale")) {
    PlainTensor weight = CompressedModule(tensors, module).read(schemes, last);
    tensors[module + ".weight"] = std::move(weight);
  }
  // These serve kernels that quantize activations or the KV cache.
  for (const char* suffix : {".input_scale", ".input_zero_point", ".input_global_scale",
                             ".output_scale", ".output_zero_point", ".k_scale", ".v_scale"})
    std::erase_if(tensors, [&](const auto& entry) { return entry.first.ends_with(suffix); });
}

}  // namespace

const QuantizationMethod kCompressedTensors{"compressed-tensors", compressed_packing,
                                            read_compressed};

}  // namespace weft
