#include "pretrained/plain_tensors.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/parallel.h"
#include "pretrained/bitsandbytes.h"

namespace weft {
namespace {

// The window's rows of a mapped matrix, with all their columns.
Tensor rows_in(const Tensor& mapped, const Window& window) {
  const Tensor span = mapped.slice_rows(window.row, (window.rows - 1) * window.step + 1);
  return every_nth_row(released_after_use(span), window.step);
}

// Calls fill(r) for each row of the window, on all threads.
void for_rows_of(const Window& window, const std::function<void(int64_t)>& fill) {
  parallel_for(window.rows, ceil_div(1 << 16, window.cols), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) fill(r);
  });
}

// A scale that is stored as an exponent alone, in the OCP's E8M0.
float power_of_two(uint8_t exponent) { return std::ldexp(1.0F, exponent - 127); }

StoredTensor take_scales(PlainTensors& tensors, const StoredTensor& codes,
                         const std::string& name) {
  auto scales = tensors.extract(name);
  if (!scales) {
    refuse("{}: `{}` is quantized, and its scales, `{}`, are missing. Download the model again.",
           codes.file.string(), codes.name, name);
  }
  return std::move(scales.mapped().stored);
}

[[noreturn]] void refuse_scales(const StoredTensor& codes, const StoredTensor& scales) {
  refuse(
      "{}: `{}` is {}[{}] and its scales are {}[{}], which doesn't fit the quantization_config of "
      "config.json. The two don't belong together.",
      codes.file.string(), codes.name, codes.dtype_name, fmt::join(codes.shape, ", "),
      scales.dtype_name, fmt::join(scales.shape, ", "));
}

// Names are copied, since taking a tensor's scales changes the map.
template <class Predicate>
std::vector<std::string> names_where(const PlainTensors& tensors, const Predicate& holds) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    if (holds(tensor.stored)) names.push_back(name);
  }
  return names;
}

// MXFP4: a row is cut into blocks of 32 values. Each is 4 bits, the first in a byte's low half,
// times its block's power of two. The product is exact in bf16.
struct Mxfp4 {
  static constexpr int64_t kBlock = 32;
  static constexpr std::array<float, 16> kLevels = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                    -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  Tensor codes, scales;  // Bytes: [rows, cols / 2] and [rows, cols / 32].

  Tensor operator()(const Window& window) const {
    const Tensor own_codes = rows_in(codes, window), own_scales = rows_in(scales, window);
    const int64_t first = window.col / kBlock, end = ceil_div(window.col + window.cols, kBlock);
    const Tensor values = Tensor::on_host(DType::kBF16, window.rows, (end - first) * kBlock);
    for_rows_of(window, [&](int64_t r) {
      const uint8_t* in = own_codes.row<uint8_t>(r) + first * kBlock / 2;
      auto* out = values.row<BFloat16>(r);
      for (int64_t block = first; block < end; ++block) {
        const float scale = power_of_two(own_scales.row<uint8_t>(r)[block]);
        for (int64_t i = 0; i < kBlock / 2; ++i, ++in) {
          *out++ = BFloat16(kLevels[*in & 15] * scale);
          *out++ = BFloat16(kLevels[*in >> 4] * scale);
        }
      }
    });
    return values.slice_cols(window.col % kBlock, window.cols);
  }
};

// NAME_blocks is [..., outputs, inputs / 32, 16], and NAME_scales lacks the last dimension.
void read_mxfp4(PlainTensors& tensors, const Settings& /*quantization*/) {
  const auto is_codes = [](const StoredTensor& t) { return t.name.ends_with("_blocks"); };
  for (const std::string& key : names_where(tensors, is_codes)) {
    const std::string name = key.substr(0, key.rfind('_'));
    const StoredTensor codes = tensors.extract(key).mapped().stored;
    const StoredTensor scales = take_scales(tensors, codes, name + "_scales");
    std::vector<int64_t> shape = scales.shape;
    shape.push_back(Mxfp4::kBlock / 2);
    if (codes.dtype_name != "U8" || scales.dtype_name != "U8" || codes.shape != shape ||
        shape.size() < 3 || !codes.bytes())
      refuse_scales(codes, scales);
    shape.pop_back();
    const int64_t blocks = shape.back(), rows = scales.bytes().size() / blocks;
    shape.back() *= Mxfp4::kBlock;
    tensors[name] = {
        codes, shape,
        Mxfp4{codes.bytes().reshape(rows, shape.back() / 2), scales.bytes().reshape(rows, blocks)}};
  }
}

// Each matrix is cut into tiles, of which the last may be partial. A value is 8 bits times its
// tile's scale.
struct BlockFp8 {
  Tensor codes;  // [matrices * height, cols]
  StoredTensor scales;
  int64_t height = 0, tile_rows = 0, tile_cols = 0;

  bool has_exponents() const { return scales.dtype_name == "U8" || scales.dtype_name == "F8_E8M0"; }
  int64_t scale_count() const {
    return has_exponents() ? scales.bytes().size() : scales.tensor().size();
  }
  std::vector<float> read_scales(int64_t first, int64_t count) const {
    if (!has_exponents()) return to_floats(scales.tensor().flat().slice_cols(first, count));
    std::vector<float> values(count);
    std::ranges::transform(std::span(scales.bytes().data<uint8_t>() + first, count), values.begin(),
                           power_of_two);
    return values;
  }

  Tensor operator()(const Window& window) const {
    const int64_t down = ceil_div(height, tile_rows), across = ceil_div(codes.cols, tile_cols);
    const auto first_tile = [&](int64_t r) {
      const int64_t row = window.row + r * window.step;
      return (row / height * down + row % height / tile_rows) * across;
    };
    const std::vector<float> tiles =
        read_scales(first_tile(0), first_tile(window.rows - 1) + across - first_tile(0));
    const Tensor in = rows_in(codes, window).slice_cols(window.col, window.cols);
    Tensor values = converted(in, DType::kF32);
    for_rows_of(window, [&](int64_t r) {
      const float* own = &tiles[first_tile(r) - first_tile(0)];
      auto* out = values.row<float>(r);
      for (int64_t c = 0; c < window.cols;) {
        const int64_t tile = (window.col + c) / tile_cols;
        const int64_t end = std::min(window.cols, (tile + 1) * tile_cols - window.col);
        for (; c < end; ++c) out[c] *= own[tile];
      }
    });
    return values;
  }
};

// NAME_scale_inv holds what NAME is multiplied by, despite its name: for each tile, or for each
// matrix. The scales of activations serve only kernels that compute in fp8.
void read_fp8(PlainTensors& tensors, const Settings& quantization) {
  constexpr char kTileKey[] = "weight_block_size";
  std::vector<int32_t> tile = quantization.integers(kTileKey);
  if (!quantization.has(kTileKey)) tile = {128, 128};
  if (tile.size() != 2 || std::ranges::min(tile) < 1)
    quantization.reject(kTileKey, "and should be two sizes, or null");

  const auto is_codes = [](const StoredTensor& t) {
    return t.dtype_name == "F8_E4M3" && t.shape.size() >= 2 && t.bytes() &&
           !t.name.ends_with("_scale_inv");
  };
  for (const std::string& name : names_where(tensors, is_codes)) {
    PlainTensor& tensor = tensors.at(name);
    const StoredTensor& codes = tensor.stored;
    const int64_t cols = codes.shape.back(), height = codes.shape[codes.shape.size() - 2];
    const int64_t rows = codes.bytes().size() / cols;
    BlockFp8 format{codes.bytes().reshape(rows, cols),
                    take_scales(tensors, codes, name + "_scale_inv"), height, height, cols};
    if (format.scale_count() != rows / height) {
      format.tile_rows = tile[0];
      format.tile_cols = tile[1];
      std::vector<int64_t> grid(codes.shape.begin(), codes.shape.end() - 2);
      grid.insert(grid.end(), {ceil_div(height, tile[0]), ceil_div(cols, tile[1])});
      if (format.scales.shape != grid) refuse_scales(codes, format.scales);
    }
    tensor.dequantize = std::move(format);
  }
  std::erase_if(tensors,
                [](const auto& entry) { return entry.first.ends_with("activation_scale"); });
}

// A method finds its own among the tensors, and gives each a shape and a way to read a window.
struct QuantizationMethod {
  std::string_view name;
  void (*read)(PlainTensors& tensors, const Settings& quantization);
};
constexpr QuantizationMethod kQuantizationMethods[] = {
    {"bitsandbytes", read_bitsandbytes}, {"fp8", read_fp8}, {"mxfp4", read_mxfp4}};

const QuantizationMethod* method_of(const Settings& quantization) {
  if (quantization.json().empty()) return nullptr;
  const auto* method = std::ranges::find(
      kQuantizationMethods, quantization.text("quant_method", ""), &QuantizationMethod::name);
  if (method == std::end(kQuantizationMethods))
    quantization.reject("quant_method",
                        "and weft reads bitsandbytes, fp8 and mxfp4. Use the unquantized model");
  return method;
}

}  // namespace

Tensor PlainTensor::read(const Window& window) const {
  if (dequantize) return dequantize(window);
  return rows_in(stored.tensor(), window).slice_cols(window.col, window.cols);
}

PlainTensors as_plain(const TensorMap& stored) {
  PlainTensors tensors;
  for (const auto& [name, tensor] : stored) tensors[name] = {tensor, tensor.shape, {}};
  return tensors;
}

PlainTensors dequantized(const TensorMap& stored, const Settings& quantization) {
  PlainTensors tensors = as_plain(stored);
  if (const QuantizationMethod* method = method_of(quantization))
    method->read(tensors, quantization);
  return tensors;
}

void require_readable(const Settings& quantization) { method_of(quantization); }

}  // namespace weft
