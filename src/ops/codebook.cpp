#include "ops/codebook.h"

#include <algorithm>

#include "core/parallel.h"

namespace weft::ops {
namespace {

// Each decade is cut into equal steps, twice as many as the one below, with a level in the middle
// of each. A sign takes half of the steps.
Codebook dynamic_codebook(bool is_signed) {
  std::vector<float> levels = {0, 1};
  for (int decade = 0; decade < 7; ++decade) {
    const int steps = (is_signed ? 1 : 2) << decade;
    for (int i = 0; i < steps; ++i) {
      const double level = std::pow(10.0, decade - 6) * (0.1 + 0.9 * (i + 0.5) / steps);
      levels.push_back(static_cast<float>(level));
      if (is_signed) levels.push_back(static_cast<float>(-level));
    }
  }
  std::ranges::sort(levels);

  Codebook book{};
  std::ranges::copy(levels, book.levels);
  book.zero = static_cast<int32_t>(std::ranges::find(levels, 0.0F) - levels.begin());
  for (int i = 0; i < Codebook::kLevels; ++i)
    book.bounds[i] = i + 1 < Codebook::kLevels ? (levels[i] + levels[i + 1]) / 2 : INFINITY;
  for (int cell = 0; cell < Codebook::kCells; ++cell) {
    const auto start = bits_as<float>(static_cast<uint32_t>(Codebook::kFirstCell + cell) << 16);
    book.lowest_codes[cell] =
        static_cast<uint8_t>(std::ranges::lower_bound(book.bounds, start) - book.bounds);
  }
  return book;
}

}  // namespace

const Codebook& Codebook::of_means() {
  static const Codebook kBook = dynamic_codebook(true);
  return kBook;
}

const Codebook& Codebook::of_variances() {
  static const Codebook kBook = dynamic_codebook(false);
  return kBook;
}

void Codebook::encode_all(const Tensor& values, const Tensor& codes, const Tensor& scales) const {
  parallel_for(scales.cols, 256, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * kBlock;
      scales.data<float>()[block] =
          encode_block(values.data<float>() + first, std::min(kBlock, values.cols - first),
                       codes.data<uint8_t>() + first);
    }
  });
}

Tensor Codebook::decode_run(const Tensor& codes, const Tensor& scales, int64_t first,
                            int64_t count) const {
  Tensor values = Tensor::on_host(DType::kF32, 1, count);
  auto* out = values.data<float>();
  const auto* code = codes.data<uint8_t>();
  const auto* scale = scales.data<float>();
  for (int64_t i = first; i < first + count; ++i) *out++ = decode(code[i], scale[i / kBlock]);
  return values;
}

Tensor Codebook::record() const {
  return Tensor::borrow(this, DType::kI32, 1, sizeof(Codebook) / sizeof(int32_t));
}

}  // namespace weft::ops
