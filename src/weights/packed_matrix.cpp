#include "weights/packed_matrix.h"

#include <mutex>

#include "core/parallel.h"

namespace weft {
namespace {

template <class T>
T unaligned_at(const Tensor& bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes.data<std::byte>() + index * sizeof(T), sizeof(T));
  return value;
}

// What each code stands for.
std::vector<float> levels_of(const PackedMatrix& matrix) {
  if (matrix.packing.codes == Packing::Codes::kFourBits) return matrix.levels;
  std::vector<float> levels(256);
  for (size_t i = 0; i < levels.size(); ++i) {
    levels[i] = matrix.packing.codes == Packing::Codes::kInt8
                    ? static_cast<float>(static_cast<int8_t>(i))
                    : static_cast<float>(bits_as<E4M3>(static_cast<uint8_t>(i)));
  }
  return levels;
}

}  // namespace

int64_t PackedMatrix::block_at(int64_t row, int64_t col) const {
  if (packing.crosses_rows) return code_at(row, col) / packing.block;
  const int64_t stored = stored_row(row);
  const int64_t down = stored / height * ceil_div(height, tile_rows) + stored % height / tile_rows;
  return down * row_blocks() + col / packing.block;
}

float PackedMatrix::scale_of(int64_t block) const {
  using enum Packing::Scales;
  if (packing.scales == kF32) return unaligned_at<float>(scales, block);
  if (packing.scales == kBF16) return unaligned_at<BFloat16>(scales, block);
  if (packing.scales == kF16) return unaligned_at<Half>(scales, block);
  const float level = scale_levels[scales.data<uint8_t>()[block]];
  return packing.scales == kCoded ? level
                                  : level * factors[block / Packing::kNestedBlocks] + offset;
}

Tensor PackedMatrix::values(int64_t row, int64_t col, int64_t row_count, int64_t col_count,
                            int64_t step) const {
  const std::vector<float> table = levels_of(*this);
  const uint8_t* bytes = codes.data<uint8_t>();
  const bool has_halves = packing.codes == Packing::Codes::kFourBits;
  Tensor result = Tensor::on_host(DType::kF32, row_count, col_count);
  parallel_for(row_count, ceil_div(1 << 16, col_count), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      auto* out = result.row<float>(r);
      const int64_t own = row + r * step, start = code_at(own, 0), first = block_at(own, 0);
      const int64_t lead = packing.crosses_rows ? start % packing.block : 0;
      // Each turn takes a run of columns that are in one block.
      for (int64_t c = col; c < col + col_count;) {
        const int64_t in_row = packing.is_reordered ? column_blocks[c] : (lead + c) / packing.block;
        const int64_t stop = packing.is_reordered ? c + 1 : (in_row + 1) * packing.block - lead;
        const float scale = scale_of(first + in_row);
        const float zero = zeros ? static_cast<float>(zeros.data<int8_t>()[first + in_row]) : 0;
        for (const int64_t last = std::min(stop, col + col_count); c < last; ++c) {
          const int64_t i = start + c;
          *out++ = (table[has_halves ? bytes[i / 2] >> i % 2 * 4 & 15 : bytes[i]] - zero) * scale;
        }
      }
    }
  });
  return result;
}

struct LastPacked::Kept {
  std::mutex mutex;
  int64_t makers = 0, maker = -1;
  std::shared_ptr<const PackedMatrix> matrix;
};

LastPacked::LastPacked() : kept_(std::make_shared<Kept>()) {}

FetchPacked LastPacked::keeping(std::function<PackedMatrix()> make) const {
  return [kept = kept_, maker = kept_->makers++, make = std::move(make)] {
    const std::lock_guard lock(kept->mutex);
    if (kept->maker != maker) {
      kept->matrix = std::make_shared<const PackedMatrix>(make());
      kept->maker = maker;
    }
    return kept->matrix;
  };
}

}  // namespace weft
