#include "weights/packed.h"

#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/parallel.h"

namespace weft {
namespace {

// The nests of its weight that a piece's blocks belong to: the first, and how many.
std::pair<int64_t, int64_t> nests_of(const Piece& piece, const Packing& packing) {
  const auto nest_at = [&](int64_t row, int64_t col) {
    return ((piece.row + row) * piece.weight.cols + piece.col + col) / packing.block /
           Packing::kNestedBlocks;
  };
  return {nest_at(0, 0), nest_at(piece.rows - 1, piece.cols - 1) + 1 - nest_at(0, 0)};
}

bool starts_weight(const Parameter& parameter, const Piece& piece) {
  return &piece == parameter.pieces.data() || piece.weight.name != (&piece - 1)->weight.name;
}

// It has no tensors yet.
ops::PackedWeight sizes_of(const Parameter& parameter) {
  const Packing& packing = parameter.packing;
  // Reordered columns may be in any of their weight's blocks.
  const int64_t width = packing.is_reordered ? parameter.pieces[0].weight.cols : parameter.cols;
  ops::PackedWeight weight{packing, parameter.rows, parameter.cols, ceil_div(width, packing.block),
                           0};
  for (const Piece& piece : parameter.pieces) {
    weight.weights += starts_weight(parameter, piece) ? 1 : 0;
    weight.nests += nests_of(piece, packing).second;
  }
  return weight;
}

int64_t words_of(const Parameter& parameter) {
  ops::PackedWeight weight = sizes_of(parameter);
  int64_t count = 0;
  for (const ops::Argument& part : weight.arguments()) count += part.rows * part.cols;
  return count;
}

// Its tensors lie end to end.
ops::PackedWeight placed_in(const Tensor& words, ops::PackedWeight weight) {
  int64_t at = 0;
  for (const ops::Argument& part : weight.arguments()) {
    *part.tensor = Tensor::over(words.slice_cols(at, part.rows * part.cols).memory, part.dtype,
                                part.rows, part.cols);
    at += part.tensor->size();
  }
  return weight;
}

class PackedParameter : public DeviceParameter {
 public:
  explicit PackedParameter(const Parameter& parameter) : sizes_(sizes_of(parameter)) {}

  Tensor matrix(const Rows& rows) const override {
    Tensor values = rows.fixed(rows.dtype, sizes_.rows, sizes_.cols);
    rows.backend->run(ops::Unpack{placed_in(value, sizes_), values});
    return values;
  }

  // It leaves `b` to multiply().
  ops::Matmul forward(const Rows& /*rows*/, const Operand& x) const override {
    return {.a = x.values};
  }

  void multiply(const Rows& rows, ops::FusedMatmul op) const override {
    if (op.matmul.b) return DeviceParameter::multiply(rows, std::move(op));
    ops::PackedMatmul packed{op, placed_in(value, sizes_)};
    // The room is taken either way, so that the arena is laid out alike for every batch.
    const Tensor room = rows.fixed(rows.dtype, sizes_.rows, sizes_.cols);
    if (packed.pays_on(rows.backend->info().kind())) return rows.run(std::move(packed));
    op.matmul.b = room;
    rows.run(ops::Unpack{std::move(packed.weight), room});
    DeviceParameter::multiply(rows, std::move(op));
  }

 private:
  ops::PackedWeight sizes_;
};

// Copies a parameter's weights into its words, piece after piece.
class PackedStack {
 public:
  explicit PackedStack(ops::PackedWeight to) : to_(std::move(to)) {}

  void start_weight(const PackedMatrix& from, const Piece& piece) {
    ++owner_;
    if (to_.levels) share_levels(from.levels, to_.levels, piece);
    if (to_.factors) {
      share_levels(from.scale_levels, to_.scale_levels, piece);
    } else if (to_.scale_levels) {
      std::ranges::copy(from.scale_levels, to_.scale_levels.row<float>(owner_));
    }
    if (to_.column_blocks)
      std::copy_n(&from.column_blocks[piece.col], to_.cols, to_.column_blocks.row<int32_t>(owner_));
  }

  void add(const PackedMatrix& from, const Piece& piece) {
    parallel_for(piece.rows, ceil_div(1 << 18, to_.cols), [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) copy_row(from, piece, piece.row + r, row_ + r);
    });
    if (to_.owners) std::fill_n(to_.owners.data<int32_t>() + row_, piece.rows, owner_);
    if (to_.factors) add_nests(from, piece);
    row_ += piece.rows;
  }

 private:
  // The stack has one such table, so its weights must agree on it.
  void share_levels(const std::vector<float>& levels, const Tensor& to, const Piece& piece) const {
    if (owner_ == 0) std::ranges::copy(levels, to.data<float>());
    if (std::ranges::equal(levels, std::span(to.data<float>(), to.cols))) return;
    refuse("`{}` is quantized to other levels than its neighbours. Add --quantize none.",
           piece.weight.name);
  }

  void copy_row(const PackedMatrix& from, const Piece& piece, int64_t row, int64_t to_row) const {
    const Packing& packing = to_.packing;
    const std::span codes(
        from.codes.data<uint8_t>() + packing.code_bytes(from.code_at(row, piece.col)),
        packing.code_bytes(to_.cols));
    std::memcpy(to_.codes.row<int32_t>(to_row), codes.data(), codes.size());
    if (packing.codes == Packing::Codes::kE4M3 &&
        (std::memchr(codes.data(), 0x7f, codes.size()) != nullptr ||
         std::memchr(codes.data(), 0xff, codes.size()) != nullptr))
      refuse("`{}` holds NaN. Download the model again.", piece.weight.name);

    const int64_t first_col = packing.is_reordered ? 0 : piece.col, bytes = packing.scale_bytes();
    for (int64_t b = 0; b < to_.row_blocks; ++b) {
      const int64_t block = from.block_at(row, first_col + b * packing.block);
      const int64_t at = to_row * to_.row_blocks + b;
      if (packing.scales == Packing::Scales::kF32) {
        to_.scales.data<float>()[at] = from.scale_of(block);
      } else {
        std::memcpy(to_.scales.data<std::byte>() + at * bytes,
                    from.scales.data<std::byte>() + block * bytes, bytes);
      }
      if (to_.zeros) to_.zeros.data<int8_t>()[at] = from.zeros.data<int8_t>()[block];
    }
  }

  void add_nests(const PackedMatrix& from, const Piece& piece) {
    const auto [first, count] = nests_of(piece, to_.packing);
    for (int64_t r = 0; r < piece.rows; ++r) {
      to_.first_blocks.data<int32_t>()[row_ + r] = static_cast<int32_t>(
          (nest_ - first) * Packing::kNestedBlocks + from.block_at(piece.row + r, piece.col));
    }
    for (int64_t i = 0; i < count; ++i, ++nest_) {
      to_.factors.row<float>(nest_)[0] = from.factors[first + i];
      to_.factors.row<float>(nest_)[1] = from.offset;
    }
  }

  ops::PackedWeight to_;
  int32_t owner_ = -1;
  int64_t row_ = 0, nest_ = 0;
};

}  // namespace

Format packed_format() {
  return {
      DType::kF32,
      [](const Parameter& parameter, Backend&, Format::Use) -> std::unique_ptr<DeviceParameter> {
        return std::make_unique<PackedParameter>(parameter);
      },
      words_of};
}

Packing fitted(const Packing& stored, const Parameter& parameter) {
  if (parameter.cols % Packing::kStep != 0) return {};
  if (stored.is_reordered || stored.block == Packing::kWholeRow) return stored;
  Packing held = stored;
  held.crosses_rows = false;
  held.block = std::gcd(stored.block, Packing::kWholeRow);
  // A rank's columns begin at a multiple of their number.
  if (stored.crosses_rows || parameter.cols != parameter.pieces.front().weight.cols)
    held.block = std::gcd(held.block, parameter.cols);
  if (held.block != stored.block && held.scales == Packing::Scales::kNested)
    held.scales = Packing::Scales::kF32;
  return held.block >= Packing::kStep ? held : Packing();
}

Tensor packed_words(const Parameter& parameter, const RegionSource& source) {
  Tensor words = Tensor::on_host(DType::kF32, 1, words_of(parameter));
  const ops::PackedWeight weight = placed_in(words, sizes_of(parameter));
  for (const Tensor& part : {weight.scales, weight.zeros}) {
    if (part) part.data<int32_t>()[part.cols - 1] = 0;  // The last word may be partly padding.
  }
  PackedStack stack(weight);
  std::shared_ptr<const PackedMatrix> from;
  for (const Piece& piece : parameter.pieces) {
    if (starts_weight(parameter, piece)) {
      from = source.packed(piece.weight.name);
      stack.start_weight(*from, piece);
    }
    stack.add(*from, piece);
  }
  return words;
}

}  // namespace weft
