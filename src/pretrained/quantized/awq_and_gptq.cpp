// AWQ and GPTQ. Both store a module as `qweight`, integers in the shape [inputs, outputs], with
// `scales` and `qzeros` in the shape [groups, outputs]. They differ in how integers fill a word.

#include <cctype>

#include "pretrained/quantized/method.h"

namespace weft {
namespace {

struct IntegerScheme {
  int64_t bits, group;
  bool is_awq = false;
  bool zeros_are_less_one = false;

  explicit IntegerScheme(const Settings& quantization)
      : bits(quantization.size("bits", 4)),
        group(quantization.integer("group_size", 128, -1, 1 << 24)),
        is_awq(quantization.text("quant_method") == "awq") {
    if (group == 0) quantization.reject("group_size", "and should be a size, or -1");
    if (bits != 4 && (bits != 8 || is_awq))
      quantization.reject("bits", is_awq ? "and weft reads AWQ in 4" : "and weft reads 4 and 8");

    const char* older_key = is_awq ? "version" : "checkpoint_format";
    const char* key = quantization.has(older_key) ? older_key : "format";
    std::string format = quantization.text(key, is_awq ? "gemm" : "gptq");
    for (char& letter : format) letter = static_cast<char>(std::tolower(letter));
    if (is_awq && format != "gemm") quantization.reject(key, "and weft reads AWQ's gemm layout");
    if (!is_awq && format != "gptq" && format != "gptq_v2")
      quantization.reject(key, "and weft reads the layouts gptq and gptq_v2");
    if (quantization.flag("is_marlin_format", false))
      quantization.reject("is_marlin_format", "and weft reads the layouts gptq and gptq_v2");
    zeros_are_less_one = format == "gptq";
  }

  Packing packing(int64_t cols) const {
    return {block_for(group, cols), bits == 4 ? Packing::Codes::kFourBits : Packing::Codes::kInt8,
            Packing::Scales::kF16, true};
  }

  // Where an output is, along a row of words. An AWQ word has four even outputs and then the odd.
  int64_t place_of(int64_t output) const {
    return is_awq ? output / 8 * 8 + output % 2 * 4 + output % 8 / 2 : output;
  }
};

// GPTQ's first format subtracts one from each zero point a word at a time, so a zero borrows from
// its neighbour. Adding to whole words undoes that.
Tensor plus_one(const Tensor& zeros, int64_t bits) {
  Tensor bytes = converted(zeros, zeros.dtype);
  for (uint32_t& word : std::span(bytes.data<uint32_t>(), bytes.size() / 4))
    word += bits == 4 ? 0x11111111 : 0x01010101;
  return bytes;
}

PackedMatrix transposed_from(PackedMatrix matrix, const IntegerScheme& scheme,
                             const StoredTensor& qweight, const StoredTensor& qzeros,
                             const StoredTensor& scales) {
  const int64_t rows = matrix.rows, groups = matrix.row_blocks();
  const StoredIntegers codes(released_after_use(qweight.bytes()), scheme.bits);
  if (scheme.is_awq) {
    matrix.codes = gathered_codes(
        matrix, codes, [&](int64_t r, int64_t c) { return c * rows + scheme.place_of(r); });
  } else {  // A word has neighbouring inputs.
    const int64_t within = codes.per_word() - 1;
    matrix.codes = gathered_codes(matrix, codes, [&](int64_t r, int64_t c) {
      return (c & ~within) * rows + r * (within + 1) + (c & within);
    });
  }
  const Tensor zero_bytes = released_after_use(qzeros.bytes());
  const StoredIntegers zeros(
      scheme.zeros_are_less_one ? plus_one(zero_bytes, scheme.bits) : zero_bytes, scheme.bits);
  matrix.zeros = gathered<int8_t>(rows, groups, [&](int64_t r, int64_t g) {
    return zeros.centred(g * rows + scheme.place_of(r));
  });
  matrix.scales = transposed(released_after_use(scales.tensor()), scales.tensor().dtype);
  return matrix;
}

Packing integer_packing(const Settings& quantization, const std::string& module) {
  Packing packing = IntegerScheme(quantization).packing(INT64_MAX);
  packing.is_reordered = quantization.flag("desc_act", false) &&
                         !quantization.flag("static_groups", false) &&
                         packing.block != Packing::kWholeRow;
  return names_module(quantization, "modules_to_not_convert", module) ? Packing() : packing;
}

void read_integers(PlainTensors& tensors, const Settings& quantization) {
  const IntegerScheme scheme(quantization);
  const int64_t per_word = 32 / scheme.bits;
  const LastPacked last;
  for (const std::string& module : stems_of(tensors, ".qweight")) {
    StoredParts parts(tensors, module, ".qweight");
    const StoredTensor qweight = parts.first(), scales = parts.take(".scales");
    parts.require(qweight.dtype_name == "I32" && qweight.shape.size() == 2, qweight);
    const int64_t rows = qweight.shape[1] * (scheme.is_awq ? per_word : 1);
    const int64_t cols = qweight.shape[0] * (scheme.is_awq ? 1 : per_word);
    parts.require(rows % per_word == 0 && cols % 2 == 0, qweight);
    PackedMatrix matrix{
        .rows = rows, .cols = cols, .packing = scheme.packing(cols), .levels = int4_levels()};
    parts.set_scale_type(matrix, scales);
    const int64_t groups = matrix.row_blocks();
    parts.require(scales.shape == std::vector{groups, rows} && matrix.scale_levels.empty(), scales);
    const StoredTensor qzeros = parts.take(".qzeros", "I32", {groups, rows / per_word});
    parts.take_column_blocks(matrix, ".g_idx");
    tensors[module + ".weight"] = {qweight, {rows, cols}, matrix.packing, last.keeping([=] {
                                     return transposed_from(matrix, scheme, qweight, qzeros,
                                                            scales);
                                   })};
  }
}

}  // namespace

const QuantizationMethod kAwq{"awq", integer_packing, read_integers};
const QuantizationMethod kGptq{"gptq", integer_packing, read_integers};

}  // namespace weft
