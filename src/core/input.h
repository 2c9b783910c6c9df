#pragma once

// Streams of bytes, for data that is larger than memory or comes through a pipe.

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/files.h"

namespace weft {

class Input {
 public:
  static constexpr size_t kPiece = 128 << 10;  // The size of each read from the source.

  // Writes bytes into `room`, which is never small, and returns how many: 0 only at the end.
  using Source = std::function<size_t(std::span<char> room)>;

  Input(std::string name, Source source) : name_(std::move(name)), source_(std::move(source)) {}
  static Input from_file(const Path& path);
  // The caller keeps the bytes alive.
  static Input from_bytes(std::string name, std::string_view bytes);

  const std::string& name() const { return name_; }
  // The next `least` bytes or more; fewer only at the end. Valid until the next peek().
  std::string_view peek(size_t least = 1);
  void skip(size_t bytes) { start_ += bytes; }

 private:
  std::string name_;
  Source source_;  // Empty once it has ended.
  std::string buffer_;
  size_t start_ = 0;
};

// Wraps `input` in a filter: `step(input, room)` is the new stream's Source.
template <class Step>
Input filtered(Input input, const Step& step) {
  const auto from = std::make_shared<Input>(std::move(input));
  return {from->name(),
          [from, step = step](std::span<char> room) mutable { return step(*from, room); }};
}

// Decodes to UTF-8 without a byte order mark, and turns every kind of line ending into \n. A byte
// order mark selects UTF-16 or UTF-32.
Input as_text(Input input);

// A whole text file, decoded by as_text(). Refuses NUL bytes, and more than `limit` bytes.
std::string read_text(const Path& path, int64_t limit);

}  // namespace weft
