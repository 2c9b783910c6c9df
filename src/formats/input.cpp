#include "formats/input.h"

#define ZLIB_CONST
#include <fcntl.h>
#include <iconv.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <memory>

#include "core/error.h"
#include "core/units.h"

namespace weft {
namespace {

using namespace std::string_view_literals;

constexpr size_t kPiece = 128 * kKiB;

// A stream that `step(input, room)` makes of another.
template <class Step>
Input filtered(Input input, const Step& step) {
  const auto from = std::make_shared<Input>(std::move(input));
  return {from->name(),
          [from, step = step](std::span<char> room) mutable { return step(*from, room); }};
}

// What one call of a decompressor did.
struct Progress {
  size_t taken;
  size_t given;
  bool whole;           // It stands at the end of a frame. Files may hold several.
  const char* trouble;  // Or null.
};

template <class Decompressor>
Input unpacked(Input input, const Decompressor& decompress) {
  return filtered(std::move(input), [=, whole = false](Input& from, std::span<char> room) mutable {
    while (!whole || !from.peek().empty()) {
      const Progress done = decompress(from.peek().substr(0, kPiece), room);
      if (done.trouble != nullptr || done.taken + done.given == 0) {
        refuse("{} cannot be decompressed: {}. Download or copy it again.", from.name(),
               done.trouble != nullptr ? done.trouble : "it is cut short");
      }
      from.skip(done.taken);
      whole = done.whole;
      if (done.given > 0) return done.given;
    }
    return size_t{0};
  });
}

Input gunzipped(Input input) {
  const std::shared_ptr<z_stream> stream(new z_stream{}, [](z_stream* state) {
    inflateEnd(state);
    delete state;
  });
  if (inflateInit2(stream.get(), 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  return unpacked(std::move(input), [stream](std::string_view in, std::span<char> room) {
    stream->next_in = reinterpret_cast<const Bytef*>(in.data());
    stream->avail_in = in.size();
    stream->next_out = reinterpret_cast<Bytef*>(room.data());
    stream->avail_out = room.size();
    const int code = inflate(stream.get(), Z_NO_FLUSH);
    if (code == Z_STREAM_END) inflateReset(stream.get());
    return Progress{in.size() - stream->avail_in, room.size() - stream->avail_out,
                    code == Z_STREAM_END, stream->msg};
  });
}

Input unzstded(Input input) {
  const std::shared_ptr<ZSTD_DCtx> context(ZSTD_createDCtx(), ZSTD_freeDCtx);
  if (!context) throw std::bad_alloc();
  ZSTD_DCtx_setParameter(context.get(), ZSTD_d_windowLogMax, 31);  // As `zstd --long=31` writes.
  return unpacked(std::move(input), [context](std::string_view bytes, std::span<char> room) {
    ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
    ZSTD_outBuffer out{room.data(), room.size(), 0};
    const size_t code = ZSTD_decompressStream(context.get(), &out, &in);
    return Progress{in.pos, out.pos, code == 0,
                    ZSTD_isError(code) != 0 ? ZSTD_getErrorName(code) : nullptr};
  });
}

Input recoded(Input input, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    refuse("{} is {}, which this system cannot convert. Save it as UTF-8.", input.name(), encoding);
  }
  const std::shared_ptr<void> converter(opened, iconv_close);
  return filtered(std::move(input), [=](Input& from, std::span<char> room) {
    const std::string_view bytes = from.peek(4);  // The longest character.
    if (bytes.empty()) return size_t{0};
    char* in = const_cast<char*>(bytes.data());
    char* out = room.data();
    size_t in_left = bytes.size(), out_left = room.size();
    iconv(converter.get(), &in, &in_left, &out, &out_left);
    if (out_left == room.size())
      refuse("{} is not valid {}. Save it as UTF-8.", from.name(), encoding);
    from.skip(bytes.size() - in_left);
    return room.size() - out_left;
  });
}

size_t copy_with_plain_line_ends(Input& from, std::span<char> room) {
  const std::string_view bytes = from.peek(2);
  size_t taken = 0, given = 0;
  while (taken < bytes.size() && given < room.size()) {
    const std::string_view rest = bytes.substr(taken, room.size() - given);
    const size_t run = rest.copy(&room[given], rest.find('\r'));
    taken += run;
    given += run;
    if (run == rest.size() || (taken > 0 && taken + 1 == bytes.size())) break;  // \n may follow.
    taken += bytes.substr(taken).starts_with("\r\n") ? 2 : 1;
    room[given++] = '\n';
  }
  from.skip(taken);
  return given;
}

}  // namespace

Input Input::from_file(const Path& path) {
  const auto file = std::make_shared<File>(path, O_RDONLY);
  return {path.string(), [file](std::span<char> room) { return file->read(room); }};
}

Input Input::from_bytes(std::string name, std::string_view bytes) {
  return {std::move(name), [bytes](std::span<char> room) mutable {
            const size_t count = bytes.copy(room.data(), room.size());
            bytes.remove_prefix(count);
            return count;
          }};
}

std::string_view Input::peek(size_t least) {
  while (buffer_.size() - start_ < least && source_) {
    buffer_.erase(0, std::exchange(start_, 0));
    const size_t filled = buffer_.size();
    buffer_.resize(filled + kPiece);
    buffer_.resize(filled + source_(std::span(buffer_).subspan(filled)));
    if (buffer_.size() == filled) source_ = nullptr;
  }
  return std::string_view(buffer_).substr(start_);
}

Input decompressed(Input input) {
  const std::string_view start = input.peek(4);
  if (start.starts_with("\x1f\x8b")) return gunzipped(std::move(input));
  // pzstd begins with a skippable frame.
  if (start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18")) {
    return unzstded(std::move(input));
  }
  return input;
}

Input as_text(Input input) {
  constexpr std::pair<std::string_view, const char*> kMarks[] = {{"\xff\xfe\0\0"sv, "UTF-32LE"},
                                                                 {"\0\0\xfe\xff"sv, "UTF-32BE"},
                                                                 {"\xff\xfe", "UTF-16LE"},
                                                                 {"\xfe\xff", "UTF-16BE"}};
  const auto* marked = std::ranges::find_if(
      kMarks, [&](const auto& mark) { return input.peek(4).starts_with(mark.first); });
  if (marked != std::end(kMarks)) input = recoded(std::move(input), marked->second);
  while (input.peek(3).starts_with("\xef\xbb\xbf")) input.skip(3);
  return filtered(std::move(input), copy_with_plain_line_ends);
}

}  // namespace weft
