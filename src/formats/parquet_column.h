#pragma once

// One leaf column of one row group, read a page at a time. Field numbers are parquet.thrift's.

#include <vector>

#include "core/json.h"
#include "formats/thrift.h"

namespace weft {

// Small numbers in Parquet's mix of repeated and bit-packed runs.
class RunReader {
 public:
  RunReader() = default;
  RunReader(std::string_view bytes, int width) : bytes_(bytes), width_(width) {}
  // One run of single bits, with no header.
  static RunReader of_bits(std::string_view bytes);

  uint32_t next();

 private:
  ByteReader bytes_;
  int width_ = 0;  // Bits; with none, every number is 0.
  uint64_t left_ = 0;
  bool packed_ = false;
  uint64_t bits_ = 0;  // The repeated number, or the packed bits that were read ahead.
  int bit_count_ = 0;
};

// Each entry has two levels. Definition counts the optional and repeated fields on its path that
// are present; repetition says which list on that path it continues, or is 0 at a new row.
struct Levels {
  uint32_t definition = 0;
  uint32_t repetition = 0;
};

class ParquetColumn {
 public:
  // `metadata` is the chunk's ColumnMetaData, and `most` are the leaf's own levels.
  ParquetColumn(std::string_view file, const Thrift& metadata, Levels most);

  // Of the next entry. Past the last one, repetition is 0.
  Levels levels() const { return levels_; }
  // The next entry: null unless it is fully defined.
  Json take();

 private:
  void advance();
  void read_page();
  void start_values();
  std::string_view take_plain(ByteReader& bytes) const;
  Json take_value();

  int64_t type_;
  int64_t codec_;
  Levels most_;
  ByteReader pages_;
  int64_t left_;  // Entries, counting the next.
  Levels levels_;

  Memory dictionary_page_;
  std::vector<std::string_view> dictionary_;

  Memory page_;
  int64_t left_in_page_ = 0;
  int64_t encoding_ = 0;
  RunReader definitions_, repetitions_;
  RunReader runs_;  // Indices into the dictionary, or truth values.
  ByteReader values_;
};

}  // namespace weft
