#include "formats/thrift.h"

namespace weft {
namespace {

enum WireType {
  kTrue = 1,
  kFalse,
  kByte,
  kI16,
  kI32,
  kI64,
  kF64,
  kBinary,
  kList,
  kSet,
  kStruct = 12
};

constexpr int kMaxDepth = 32;
constexpr uint64_t kMaxListSize = 1 << 20;

int64_t take_zigzag(ByteReader& bytes) {
  const uint64_t folded = bytes.varint();
  return static_cast<int64_t>((folded >> 1) ^ -(folded & 1));
}

}  // namespace

Thrift Thrift::take_struct(ByteReader& bytes) { return take(bytes, kStruct, 0); }

Thrift Thrift::take(ByteReader& bytes, int type, int depth) {
  if (depth > kMaxDepth) refuse("it is damaged: its metadata nests too deeply");
  const std::string_view start = bytes.rest();
  switch (type) {
    case kTrue:
    case kFalse:
      break;
    case kByte:
    case kF64:
      bytes.take(type == kByte ? 1 : 8);
      break;
    case kI16:
    case kI32:
    case kI64:
      bytes.varint();
      break;
    case kBinary:
      bytes.take(bytes.varint());
      break;
    case kList:
    case kSet:
      take_list(bytes, depth + 1);
      break;
    case kStruct:
      for (int64_t field = 0; take_field(bytes, field, depth + 1);) continue;
      break;
    default:
      refuse("it is damaged: its metadata has a value of no known type");
  }
  return {type, start.substr(0, start.size() - bytes.rest().size())};
}

// A byte holds the step from the last field's number, then the type. 0 ends the struct.
std::optional<Thrift> Thrift::take_field(ByteReader& bytes, int64_t& field, int depth) {
  const auto head = bytes.little_endian<uint8_t>();
  if (head == 0) return {};
  field = head >> 4 != 0 ? field + (head >> 4) : static_cast<int16_t>(take_zigzag(bytes));
  return take(bytes, head & 15, depth);
}

std::vector<Thrift> Thrift::take_list(ByteReader& bytes, int depth) {
  const auto head = bytes.little_endian<uint8_t>();
  const uint64_t size = head >> 4 == 15 ? bytes.varint() : head >> 4;
  if (size > kMaxListSize) refuse("its metadata lists more than {} things", kMaxListSize);
  const int type = (head & 15) <= kFalse ? kByte : head & 15;  // Truth values take a byte here.
  std::vector<Thrift> items;
  while (items.size() < size) items.push_back(take(bytes, type, depth));
  return items;
}

ByteReader Thrift::open_as(bool right_type) const {
  if (!right_type) refuse("it is damaged: its metadata has a value of the wrong type");
  return ByteReader(bytes_);
}

std::optional<Thrift> Thrift::find(int64_t field) const {
  ByteReader bytes = open_as(type_ == kStruct);
  for (int64_t number = 0;;) {
    const std::optional<Thrift> value = take_field(bytes, number, 0);
    if (!value || number == field) return value;
  }
}

Thrift Thrift::operator[](int64_t field) const {
  const std::optional<Thrift> value = find(field);
  if (!value) refuse("it is damaged: its metadata lacks a field");
  return *value;
}

int64_t Thrift::integer_or(int64_t field, int64_t otherwise) const {
  const std::optional<Thrift> value = find(field);
  return value ? value->integer() : otherwise;
}

int64_t Thrift::integer() const {
  if (type_ == kTrue || type_ == kFalse) return type_ == kTrue ? 1 : 0;
  ByteReader bytes = open_as(type_ >= kI16 && type_ <= kI64);
  return take_zigzag(bytes);
}

std::string_view Thrift::text() const {
  ByteReader bytes = open_as(type_ == kBinary);
  return bytes.take(bytes.varint());
}

std::vector<Thrift> Thrift::list() const {
  ByteReader bytes = open_as(type_ == kList);
  return take_list(bytes, 0);
}

}  // namespace weft
