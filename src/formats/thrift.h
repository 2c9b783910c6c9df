#pragma once

// Thrift's compact protocol, in which Parquet describes itself.

#include <optional>
#include <vector>

#include "formats/byte_reader.h"

namespace weft {

// A view of one value, decoded as it is looked at, so a footer of any size takes no memory.
// Looking at it as the wrong type refuses.
class Thrift {
 public:
  // The struct at the front of `bytes`, which then moves past it.
  static Thrift take_struct(ByteReader& bytes);

  // A struct's fields go by number.
  std::optional<Thrift> find(int64_t field) const;
  Thrift operator[](int64_t field) const;
  int64_t integer_or(int64_t field, int64_t otherwise) const;

  int64_t integer() const;  // Or a truth value.
  std::string_view text() const;
  std::vector<Thrift> list() const;

 private:
  Thrift(int type, std::string_view bytes) : type_(type), bytes_(bytes) {}
  static Thrift take(ByteReader& bytes, int type, int depth);
  static std::optional<Thrift> take_field(ByteReader& bytes, int64_t& field, int depth);
  static std::vector<Thrift> take_list(ByteReader& bytes, int depth);
  ByteReader open_as(bool right_type) const;

  int type_;
  std::string_view bytes_;
};

}  // namespace weft
