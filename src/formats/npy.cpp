#include "formats/npy.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>

#include "formats/byte_reader.h"

namespace weft {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::pair<DType, std::string_view> kTypes[] = {
    {DType::kF32, "'<f4'"}, {DType::kF16, "'<f2'"}, {DType::kI32, "'<i4'"}};

// What follows `key` in the header, which is a Python dict.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(key);
  if (at == std::string_view::npos) refuse("it is damaged: its header has no {}", key);
  header.remove_prefix(at + key.size());
  return header.substr(std::min(header.size(), header.find_first_not_of(": ")));
}

DType type_of(std::string_view header) {
  for (const auto& [dtype, code] : kTypes) {
    if (value_of(header, "'descr'").starts_with(code)) return dtype;
  }
  refuse("its type is not float32, float16 or int32. Convert it with astype");
}

Tensor parse(const MappedFile& file) {
  ByteReader reader(file.bytes());
  if (!file.bytes().starts_with(kMagic)) refuse("it is not a .npy file");
  const char version = reader.take(kMagic.size() + 2)[kMagic.size()];
  const std::string_view header = reader.take(version == 1 ? reader.little_endian<uint16_t>()
                                                           : reader.little_endian<uint32_t>());
  const DType dtype = type_of(header);
  if (!value_of(header, "'fortran_order'").starts_with("False")) {
    refuse("it is in Fortran order. Save numpy.ascontiguousarray of it");
  }
  std::string_view shape = value_of(header, "'shape'");
  shape = shape.substr(0, shape.find(')'));
  const int64_t most = std::ssize(reader.rest()) / size_of(dtype);
  int64_t rows = 1, cols = 1;
  for (size_t at = 0; (at = shape.find_first_not_of("(, ", at)) != std::string_view::npos;) {
    rows *= cols;
    const auto [end, error] = std::from_chars(shape.data() + at, shape.data() + shape.size(), cols);
    if (error != std::errc() || cols < 1) refuse("its shape is empty or damaged");
    if (cols > most / rows) break;
    at = end - shape.data();
  }
  if (cols > most / rows) refuse("it is cut short: its shape needs more values than it has");
  return Tensor::over(file.memory_at(reader.rest().data() - file.bytes().data()), dtype, rows,
                      cols);
}

}  // namespace

void write_npy(const Path& path, const Tensor& host) {
  const Tensor plain =
      converted(host, storage_type(host.dtype) == DType::kBF16 ? DType::kF32 : host.dtype);
  const auto* type =
      std::ranges::find(kTypes, plain.dtype, &std::pair<DType, std::string_view>::first);
  // With the ten bytes before it, the header fills 128 bytes, so the values are aligned.
  const std::string header =
      fmt::format("{{'descr': {}, 'fortran_order': False, 'shape': ({}, {}), }}", type->second,
                  plain.rows, plain.cols);
  File file(path, O_WRONLY | O_CREAT | O_TRUNC);
  file.write(fmt::format("{}{:c}{:c}{:c}{:c}{:<117}\n", kMagic, 1, 0, 118, 0, header));
  file.write(bytes_of(plain));
}

Tensor read_npy(const Path& path) {
  const MappedFile file(path);
  try {
    return parse(file);
  } catch (const InputError& error) {
    refuse("{}: {}.", path.string(), error.what());
  }
}

}  // namespace weft
