// gpt-oss's experts: E2M1 codes, and a power of two for each 32 of them.

#include "pretrained/quantized/method.h"

namespace weft {
namespace {

constexpr Packing kMxfp4Packing{.block = 32, .scales = Packing::Scales::kCoded};

Packing mxfp4_packing(const Settings& /*quantization*/, const std::string& module) {
  return module.find(".experts.") != std::string::npos ? kMxfp4Packing : Packing();
}

// NAME_blocks is [..., outputs, inputs / 32, 16], and NAME_scales lacks the last dimension.
void read_mxfp4(PlainTensors& tensors, const Settings& /*quantization*/) {
  for (const std::string& name : stems_of(tensors, "_blocks")) {
    StoredParts parts(tensors, name, "_blocks");
    const StoredTensor& codes = parts.first();
    std::vector<int64_t> shape = codes.shape;
    parts.require(codes.dtype_name == "U8" && shape.size() >= 3 && shape.back() == 16, codes);
    shape.pop_back();
    const StoredTensor scales = parts.take("_scales", "U8", shape);
    const int64_t rows = scales.bytes().size() / shape.back();
    shape.back() *= kMxfp4Packing.block;
    PackedMatrix matrix{
        .rows = rows, .cols = shape.back(), .packing = kMxfp4Packing, .levels = fp4_levels()};
    parts.set_scale_type(matrix, scales);
    tensors[name] = mapped_tensor(matrix, shape, codes, scales);
  }
}

}  // namespace

const QuantizationMethod kMxfp4{"mxfp4", mxfp4_packing, read_mxfp4};

}  // namespace weft
