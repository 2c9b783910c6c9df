#include "formats/decompress.h"

#define ZLIB_CONST
#include <bzlib.h>
#include <lzma.h>
#include <zlib.h>
#include <zstd.h>

#include "core/error.h"

namespace weft {
namespace {

// What one call of a decompressor did.
struct Progress {
  size_t taken;
  size_t given;
  bool whole;           // The decompressor is at the end of a frame. A file may hold several.
  const char* trouble;  // The error, or null.
};

template <class Decompressor>
Input unpacked(Input input, const Decompressor& decompress) {
  return filtered(std::move(input), [=, whole = false](Input& from, std::span<char> room) mutable {
    while (!whole || !from.peek().empty()) {
      const Progress done = decompress(from.peek().substr(0, Input::kPiece), room);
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

Input unxzed(Input input) {
  const std::shared_ptr<lzma_stream> stream(new lzma_stream{}, [](lzma_stream* state) {
    lzma_end(state);
    delete state;
  });
  const auto start = [stream] {
    if (lzma_stream_decoder(stream.get(), uint64_t{1} << 31, 0) != LZMA_OK) throw std::bad_alloc();
  };
  start();
  return unpacked(std::move(input), [=](std::string_view in, std::span<char> room) {
    if (stream->total_in == 0 && in.starts_with('\0')) return Progress{1, 0, true};  // Padding.
    stream->next_in = reinterpret_cast<const uint8_t*>(in.data());
    stream->avail_in = in.size();
    stream->next_out = reinterpret_cast<uint8_t*>(room.data());
    stream->avail_out = room.size();
    const lzma_ret code = lzma_code(stream.get(), LZMA_RUN);
    const bool whole = code == LZMA_STREAM_END;
    const Progress done{in.size() - stream->avail_in, room.size() - stream->avail_out, whole,
                        whole || code == LZMA_OK ? nullptr : "it is damaged"};
    if (whole) start();
    return done;
  });
}

Input bunzipped(Input input) {
  const std::shared_ptr<bz_stream> stream(new bz_stream{}, [](bz_stream* state) {
    BZ2_bzDecompressEnd(state);
    delete state;
  });
  const auto start = [stream] {
    BZ2_bzDecompressEnd(stream.get());
    if (BZ2_bzDecompressInit(stream.get(), 0, 0) != BZ_OK) throw std::bad_alloc();
  };
  start();
  return unpacked(std::move(input), [=](std::string_view in, std::span<char> room) {
    stream->next_in = const_cast<char*>(in.data());
    stream->avail_in = in.size();
    stream->next_out = room.data();
    stream->avail_out = room.size();
    const int code = BZ2_bzDecompress(stream.get());
    const bool whole = code == BZ_STREAM_END;
    const Progress done{in.size() - stream->avail_in, room.size() - stream->avail_out, whole,
                        whole || code == BZ_OK ? nullptr : "it is damaged"};
    if (whole) start();
    return done;
  });
}

using Unpack = Input (*)(Input);

Unpack unpacker_for(std::string_view start) {
  if (start.starts_with("\x1f\x8b")) return gunzipped;
  // pzstd begins with a skippable frame.
  if (start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18")) {
    return unzstded;
  }
  if (start.starts_with("\xfd"
                        "7zXZ"))
    return unxzed;
  // A text may begin with BZh, so the magic number of a block, or of the stream's end, must follow.
  const std::string_view block = start.substr(std::min<size_t>(4, start.size()), 6);
  const bool bzip2 = start.starts_with("BZh") && (block == "1AY&SY" || block == "\x17rE8P\x90");
  return bzip2 ? bunzipped : nullptr;
}

}  // namespace

bool is_compressed(std::string_view start) { return unpacker_for(start) != nullptr; }

Input decompressed(Input input) {
  const Unpack unpack = unpacker_for(input.peek(16));
  return unpack != nullptr ? unpack(std::move(input)) : std::move(input);
}

}  // namespace weft
