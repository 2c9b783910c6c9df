#include "formats/event_file.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <bit>
#include <chrono>

namespace weft {
namespace {

// The numbers of the fields, in TensorBoard's event.proto and summary.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum InnerField { kSummaryValue = 1, kValueTag = 1, kSimpleValue = 2, kSessionStatus = 1 };
constexpr uint64_t kSessionStart = 1;

template <class T>
std::string little_endian(T value) {
  return std::string(bytes_of(std::span(&value, 1)));
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// A protocol buffer's field begins with its number and its wire type.
std::string field(int number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) {
  return varint(number << 3 | 1) + little_endian(value);
}
std::string field(int number, float value) {
  return varint(number << 3 | 5) + little_endian(value);
}
std::string field(int number, std::string_view bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + std::string(bytes);
}

// Each part of a TFRecord is followed by its CRC-32C, rotated and offset.
std::string with_crc(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78U;
  }
  return bytes + little_endian(std::rotr(~crc, 15) + 0xA282EAD8U);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads files in the order of their names.
Path new_event_path(const Path& folder) {
  make_folder(folder);
  return folder / fmt::format("events.out.tfevents.{:.6f}.weft", wall_time());
}

}  // namespace

EventFile::EventFile(const Path& folder, int64_t first_step)
    : file_(new_event_path(folder), O_WRONLY | O_CREAT | O_APPEND) {
  write_event(0, field(kFileVersion, "brain.Event:2"));
  write_event(first_step, field(kSessionLog, field(kSessionStatus, kSessionStart)));
}

void EventFile::remove_all(const Path& folder) {
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    if (entry.path().extension() == ".weft") std::filesystem::remove(entry);
  }
}

void EventFile::add(int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += field(kSummaryValue,
                     field(kValueTag, tag) + field(kSimpleValue, static_cast<float>(value)));
  }
  write_event(step, field(kSummary, summary));
}

void EventFile::write_event(int64_t step, std::string_view fields) {
  const std::string event = field(kWallTime, wall_time()) +
                            field(kStep, static_cast<uint64_t>(step)) + std::string(fields);
  file_.write(with_crc(little_endian<uint64_t>(event.size())) + with_crc(event));
}

}  // namespace weft
