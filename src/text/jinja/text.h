#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weft::jinja {

// What one rendering may use. A step is an operation, a list item or 16 bytes of text.
struct Limits {
  int64_t steps = 50'000'000;
  size_t text_bytes = size_t{128} << 20;
};
constexpr int kMaxDepth = 400;  // Of syntax, of values, and of calls.

// Puts limits in force on this thread while it lives.
class Budget {
 public:
  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // These refuse when the limits are passed.
  static void spend(size_t steps);
  static void spend_on_bytes(size_t bytes) { spend(1 + bytes / 16); }
  static void check_text(size_t bytes);

 private:
  Limits limits_;
  int64_t spent_ = 0;
};

// Bits that each byte carries through every operation, so the output tells where it came from.
using Tags = uint8_t;
constexpr Tags kGenerated = 1;     // Written inside {% generation %}.
constexpr Tags kInMarkedPass = 2;  // Written by a loop's pass over an item that the caller chose.
constexpr Tags kStartsMarkedPass = 4;
constexpr Tags kFirstFreeTag = 8;  // This bit and those above it are the caller's.

// A UTF-8 string with tags.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Tags tags = 0) { append(bytes, tags); }

  const std::string& bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  Tags tags_at(size_t at) const { return static_cast<Tags>(tags_[at]); }

  void append(std::string_view bytes, Tags tags = 0);
  void append(const Text& other, size_t begin = 0, size_t end = std::string::npos);
  Text slice(size_t begin, size_t end) const;
  void add_tags(Tags tags, size_t begin, size_t end);

 private:
  std::string bytes_;
  std::string tags_;
};

// The end of the white space that starts at `at`, and the start of that which ends there, by
// Python's idea of white space.
bool is_python_space(char32_t letter);
size_t skip_python_spaces(std::string_view text, size_t at);
size_t skip_python_spaces_back(std::string_view text, size_t at);

}  // namespace weft::jinja
