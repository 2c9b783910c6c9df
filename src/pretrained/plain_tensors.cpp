#include "pretrained/plain_tensors.h"

#include <nlohmann/json.hpp>

#include "pretrained/quantized/method.h"

namespace weft {
namespace {

const QuantizationMethod* method_of(const Settings& quantization) {
  if (quantization.json().empty()) return nullptr;
  std::string known;
  for (const QuantizationMethod* method :
       {&kAwq, &kBitsandbytes, &kCompressedTensors, &kBlockFp8, &kGptq, &kMxfp4}) {
    if (method->name == quantization.text("quant_method", "")) return method;
    known += std::string(method->name) + ", ";
  }
  quantization.reject("quant_method",
                      "and weft reads " + known + "and no other. Use the unquantized model");
}

}  // namespace

Tensor PlainTensor::read(const Window& window) const {
  if (packed)
    return packed()->values(window.row, window.col, window.rows, window.cols, window.step);
  const Tensor span = stored.tensor().slice_rows(window.row, (window.rows - 1) * window.step + 1);
  return every_nth_row(released_after_use(span), window.step).slice_cols(window.col, window.cols);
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

Packing likely_packing(const Settings& quantization, const std::string& module) {
  const QuantizationMethod* method = method_of(quantization);
  return method != nullptr ? method->packing(quantization, module) : Packing();
}

void require_readable(const Settings& quantization) { likely_packing(quantization, ""); }

}  // namespace weft
