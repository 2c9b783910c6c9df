#include "weights/packed.h"

#include <cstring>

#include "core/error.h"

namespace weft {
namespace {

// Among its weight's blocks, the first of a piece's row.
int64_t first_block_of(const Piece& piece, int64_t row, int64_t block) {
  return ((piece.row + row) * piece.weight.cols + piece.col) / block;
}

// The groups of its weight that a piece's blocks belong to: the first, and how many.
std::pair<int64_t, int64_t> groups_of(const Piece& piece, int64_t block) {
  const int64_t first = first_block_of(piece, 0, block) / ops::Unpack::kGroupBlocks;
  const int64_t end = first_block_of(piece, piece.rows - 1, block) + piece.cols / block;
  return {first, ceil_div(end, ops::Unpack::kGroupBlocks) - first};
}

// Where the tensors of ops::Unpack lie among a parameter's words.
class PackedLayout {
 public:
  explicit PackedLayout(const Parameter& parameter) : parameter_(parameter) {
    for (const Piece& piece : parameter.pieces)
      groups_ += groups_of(piece, parameter.packing.block).second;
  }

  // Calls part(tensor, dtype, rows, cols) for each, in their order.
  template <class Part>
  void for_each_part(ops::Unpack& op, const Part& part) const {
    const Parameter& p = parameter_;
    const int64_t blocks = p.size() / p.packing.block;
    part(op.codes, DType::kI32, p.rows, p.cols / 8);
    part(op.levels, DType::kF32, 1, ops::Unpack::kLevels);
    if (!p.packing.is_double_quantized) return part(op.scales, DType::kF32, 1, blocks);
    part(op.scales, DType::kF32, groups_, 2);
    part(op.scale_codes, DType::kI32, 1, ceil_div(blocks, 4));
    part(op.scale_levels, DType::kF32, 1, ops::Unpack::kScaleLevels);
    part(op.first_blocks, DType::kI32, 1, p.rows);
  }

  int64_t words() const {
    int64_t count = 0;
    ops::Unpack unused;
    for_each_part(unused,
                  [&](Tensor&, DType, int64_t rows, int64_t cols) { count += rows * cols; });
    return count;
  }

  // It has no `out` yet.
  ops::Unpack unpacking(const Tensor& words) const {
    ops::Unpack op{parameter_.packing.block};
    int64_t at = 0;
    for_each_part(op, [&](Tensor& tensor, DType dtype, int64_t rows, int64_t cols) {
      tensor = Tensor::over(words.slice_cols(at, rows * cols).memory, dtype, rows, cols);
      at += rows * cols;
    });
    return op;
  }

 private:
  const Parameter& parameter_;
  int64_t groups_ = 0;
};

class PackedParameter : public DeviceParameter {
 public:
  explicit PackedParameter(const Parameter& parameter)
      : parameter_(parameter), layout_(parameter) {}

  Tensor matrix(const Rows& rows) const override {
    ops::Unpack op = layout_.unpacking(value);
    op.out = rows.fixed(rows.dtype, parameter_.rows, parameter_.cols);
    rows.backend->run(op);
    return op.out;
  }

 private:
  const Parameter& parameter_;
  PackedLayout layout_;
};

// A stacked matrix has one table of levels, so its weights must agree on them.
void copy_levels(const std::vector<float>& levels, const Tensor& to, bool is_first,
                 const Piece& piece) {
  if (is_first) std::ranges::copy(levels, to.data<float>());
  if (std::ranges::equal(levels, std::span(to.data<float>(), to.cols))) return;
  refuse("`{}` is quantized to other levels than its neighbours. Use the unquantized model.",
         piece.weight.name);
}

}  // namespace

Format packed_format() {
  return {
      DType::kF32,
      [](const Parameter& parameter, Backend&, Format::Use) -> std::unique_ptr<DeviceParameter> {
        return std::make_unique<PackedParameter>(parameter);
      },
      [](const Parameter& parameter) { return PackedLayout(parameter).words(); }};
}

bool fits_packing(const Parameter& parameter, const Packing& packing) {
  return std::ranges::all_of(parameter.pieces, [block = packing.block](const Piece& piece) {
    return piece.weight.cols % block == 0 && piece.col % block == 0 && piece.cols % block == 0;
  });
}

Tensor packed_words(const Parameter& parameter, const RegionSource& source) {
  const PackedLayout layout(parameter);
  Tensor words = Tensor::on_host(DType::kF32, 1, layout.words());
  const ops::Unpack to = layout.unpacking(words);
  const auto [block, is_double_quantized] = parameter.packing;
  const int64_t row_blocks = parameter.cols / block;
  if (is_double_quantized) to.scale_codes.data<int32_t>()[to.scale_codes.cols - 1] = 0;

  std::shared_ptr<const PackedMatrix> from;
  int64_t row = 0, group = 0;
  for (const Piece& piece : parameter.pieces) {
    const bool is_first = row == 0;
    if (is_first || piece.weight.name != (&piece - 1)->weight.name)
      from = source.packed(piece.weight.name);
    copy_levels(from->levels, to.levels, is_first, piece);
    const auto [first_group, groups] = groups_of(piece, block);
    for (int64_t r = 0; r < piece.rows; ++r, ++row) {
      const int64_t first = first_block_of(piece, r, block);
      std::memcpy(to.codes.row<int32_t>(row), from->codes.data<uint8_t>() + first * block / 2,
                  parameter.cols / 2);
      if (is_double_quantized) {
        std::memcpy(to.scale_codes.data<uint8_t>() + row * row_blocks,
                    from->scale_codes.data<uint8_t>() + first, row_blocks);
        to.first_blocks.data<int32_t>()[row] =
            static_cast<int32_t>((group - first_group) * ops::Unpack::kGroupBlocks + first);
      } else {
        std::copy_n(&from->scales[first], row_blocks, to.scales.data<float>() + row * row_blocks);
      }
    }
    if (!is_double_quantized) continue;
    copy_levels(from->scale_levels, to.scale_levels, is_first, piece);
    for (int64_t g = 0; g < groups; ++g, ++group) {
      to.scales.row<float>(group)[0] = from->scales[first_group + g];
      to.scales.row<float>(group)[1] = from->offset;
    }
  }
  return words;
}

}  // namespace weft
