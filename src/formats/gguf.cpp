#include "formats/gguf.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "core/error.h"
#include "formats/gguf_blocks.h"
#include "formats/value_range.h"

namespace weft {
namespace {

constexpr uint32_t kVersion = 3;
constexpr int64_t kAlignment = 32;
// The format's number for each of GgufValue's alternatives. A list uses the number of its element
// type.
constexpr uint32_t kValueTypes[] = {4, 6, 7, 8, 5, 6, 7, 8};
constexpr uint32_t kArrayType = 9;

template <class Number>
void put(std::string& out, Number number) {
  out += bytes_of(std::span(&number, 1));
}

void put(std::string& out, const std::string& text) {
  put<uint64_t>(out, text.size());
  out += text;
}

template <class Single>
void put_typed(std::string& out, uint32_t type, const Single& value) {
  put(out, type);
  put(out, value);
}

template <class Element>
void put_typed(std::string& out, uint32_t type, const std::vector<Element>& list) {
  put(out, kArrayType);
  put(out, type);
  put<uint64_t>(out, list.size());
  for (const Element& element : list) put(out, element);
}

int64_t bytes_in(const GgufTensor& tensor) {
  const int64_t size =
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  if (const GgufBlockFormat* blocks = block_format_of(tensor.type))
    return size / blocks->values * blocks->bytes;
  return size * (tensor.type == GgufType::kF32 ? 4 : 2);
}

std::string padding_after(int64_t bytes) {
  return std::string(round_up(bytes, kAlignment) - bytes, 0);
}

std::string header_for(const GgufMetadata& metadata, const std::vector<GgufTensor>& tensors) {
  std::string out = "GGUF";
  put(out, kVersion);
  put<uint64_t>(out, tensors.size());
  put<uint64_t>(out, metadata.size());
  for (const auto& [key, value] : metadata) {
    put(out, key);
    std::visit([&, type = kValueTypes[value.index()]](auto& held) { put_typed(out, type, held); },
               value);
  }
  int64_t offset = 0;
  for (const GgufTensor& tensor : tensors) {
    put(out, tensor.name);
    put(out, static_cast<uint32_t>(tensor.shape.size()));
    for (const int64_t extent : std::views::reverse(tensor.shape)) put(out, extent);
    put(out, static_cast<uint32_t>(tensor.type));
    put(out, offset);
    offset += round_up(bytes_in(tensor), kAlignment);
  }
  return out + padding_after(std::ssize(out));
}

void write_part(AtomicFile& out, const GgufTensor& tensor, const Tensor& part) {
  using enum GgufType;
  const std::span<const float> values(part.data<float>(), part.size());
  const GgufBlockFormat* blocks = block_format_of(tensor.type);
  const float limit = tensor.type == kF16 ? kLargestHalf
                      : blocks != nullptr ? blocks->largest
                                          : std::numeric_limits<float>::max();
  require_within(limit, values, tensor.name);
  if (tensor.type == kF32) {
    out.write(bytes_of(values));
  } else if (blocks != nullptr) {
    out.write(to_blocks(values, *blocks));
  } else {
    out.write(bytes_of(converted(part, tensor.type == kF16 ? DType::kF16 : DType::kBF16)));
  }
}

}  // namespace

void write_gguf(const Path& file, const GgufMetadata& metadata,
                const std::vector<GgufTensor>& tensors) {
  AtomicFile out(file);
  out.write(header_for(metadata, tensors));
  for (const GgufTensor& tensor : tensors) {
    for (const auto& fetch : tensor.parts) write_part(out, tensor, fetch());
    out.write(padding_after(bytes_in(tensor)));
  }
  out.commit();
}

}  // namespace weft
