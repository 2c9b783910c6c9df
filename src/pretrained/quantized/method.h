#pragma once

// The methods of quantization that weft reads, and what their readers have in common.

#include "core/parallel.h"
#include "pretrained/plain_tensors.h"

namespace weft {

// Both functions are given config.json's quantization_config.
struct QuantizationMethod {
  std::string_view name;
  // How a linear layer is likely to be stored, without a look at the files. It refuses settings
  // that weft can't read.
  Packing (*packing)(const Settings& quantization, const std::string& module);
  // Puts a packed tensor in the place of each quantized weight's parts.
  void (*read)(PlainTensors& tensors, const Settings& quantization);
};

extern const QuantizationMethod kAwq, kBitsandbytes, kBlockFp8, kCompressedTensors, kGptq, kMxfp4;

// Whether the list at `key` has some of the module's dotted parts, or "re:" and a pattern for it.
bool names_module(const Settings& settings, const std::string& key, const std::string& module);

// What stands before `suffix`, in each name that has it.
std::vector<std::string> stems_of(const PlainTensors& tensors, std::string_view suffix);

// The tensors that one weight is stored as, whose names begin alike.
class StoredParts {
 public:
  // Takes the first part, which exists.
  StoredParts(PlainTensors& tensors, std::string stem, const std::string& suffix);

  const StoredTensor& first() const { return first_; }
  bool has(const std::string& suffix) const { return tensors_.contains(stem_ + suffix); }
  // Takes a part out of the tensors, and refuses one that is missing.
  StoredTensor take(const std::string& suffix);
  // The same, for a part that must have this type and shape.
  StoredTensor take(const std::string& suffix, std::string_view dtype,
                    const std::vector<int64_t>& shape);
  // Refuses `part` unless it fits.
  void require(bool fits, const StoredTensor& part) const;

  // Gives `matrix`, whose packing has its block, the type of scales that `scales` has.
  void set_scale_type(PackedMatrix& matrix, const StoredTensor& scales) const;
  // Takes the block of each of its columns, if there is such a part and it is out of order.
  void take_column_blocks(PackedMatrix& matrix, const std::string& suffix);

 private:
  PlainTensors& tensors_;
  std::string stem_;
  StoredTensor first_;
};

// A tensor of this shape, which is `matrix` with the codes and scales as they lie in the files.
PlainTensor mapped_tensor(const PackedMatrix& matrix, std::vector<int64_t> shape,
                          const StoredTensor& codes, const StoredTensor& scales);

// The levels of the OCP's E2M1, and those of integers that are stored plus 8.
std::vector<float> fp4_levels();
std::vector<float> int4_levels();

// A group of at least a row, or of -1, is the whole row.
inline int64_t block_for(int64_t group, int64_t cols) {
  return group < 0 || group >= cols ? Packing::kWholeRow : group;
}

// Unsigned integers of 4 or 8 bits, in words whose lowest bits come first.
class StoredIntegers {
 public:
  StoredIntegers(Tensor bytes, int64_t bits) : bytes_(std::move(bytes)), bits_(bits) {}

  int operator[](int64_t index) const {
    const uint8_t* bytes = bytes_.data<uint8_t>();
    return bits_ == 8 ? bytes[index] : bytes[index / 2] >> index % 2 * 4 & 15;
  }
  // Less the middle of their range.
  int centred(int64_t index) const { return (*this)[index] - (1 << (bits_ - 1)); }
  int64_t per_word() const { return 32 / bits_; }

 private:
  Tensor bytes_;
  int64_t bits_;
};

// The bytes of a matrix whose entries, of type T, are entry(row, col). It goes through a few rows
// at a time, since files may have the transpose.
template <class T, class Entry>
Tensor gathered(int64_t rows, int64_t cols, const Entry& entry) {
  Tensor bytes = host_bytes(rows * cols * sizeof(T));
  parallel_for(rows, 32, [&](int64_t begin, int64_t end) {
    for (int64_t left = 0; left < cols; left += 16) {
      for (int64_t r = begin; r < end; ++r) {
        for (int64_t c = left; c < std::min(cols, left + 16); ++c)
          bytes.data<T>()[r * cols + c] = static_cast<T>(entry(r, c));
      }
    }
  });
  return bytes;
}

// The codes of `matrix`, from integers among which place(row, col) finds each.
template <class Place>
Tensor gathered_codes(const PackedMatrix& matrix, const StoredIntegers& codes, const Place& place) {
  if (matrix.packing.codes == Packing::Codes::kInt8) {
    return gathered<int8_t>(matrix.rows, matrix.cols,
                            [&](int64_t r, int64_t c) { return codes.centred(place(r, c)); });
  }
  return gathered<uint8_t>(matrix.rows, matrix.cols / 2, [&](int64_t r, int64_t c) {
    return codes[place(r, 2 * c)] | codes[place(r, 2 * c + 1)] << 4;
  });
}

}  // namespace weft
