#include "formats/llmc_tokens.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/error.h"

namespace weft {
namespace {

struct Header {
  int32_t magic;
  int32_t version;
  int32_t count;
  std::array<int32_t, 253> zeros;
};

constexpr Header kNarrow = {20240520, 1};
constexpr Header kWide = {20240801, 7};

// A short file's header is padded with zeros.
Header read_header(File& file) {
  Header header{};
  file.read({reinterpret_cast<char*>(&header), sizeof header});
  return header;
}

}  // namespace

void MappedTokens::copy(int64_t first, std::span<int32_t> out) const {
  if (wide) {
    std::copy_n(reinterpret_cast<const int32_t*>(memory.get()) + first, out.size(), out.begin());
  } else {
    std::copy_n(reinterpret_cast<const uint16_t*>(memory.get()) + first, out.size(), out.begin());
  }
}

bool is_token_shard(const Path& path) {
  if (!std::filesystem::is_regular_file(path)) return false;  // Reading a pipe would drain it.
  File file(path, O_RDONLY);
  const int32_t magic = read_header(file).magic;
  return magic == kNarrow.magic || magic == kWide.magic;
}

MappedTokens read_token_shard(const Path& path) {
  File file(path, O_RDONLY);
  const Header header = read_header(file);
  const bool wide = header.magic == kWide.magic;
  const Header& known = wide ? kWide : kNarrow;
  if (header.magic != known.magic || header.version != known.version) {
    refuse("{} is not a token shard of version 1 or 7. Write it again with `weft tokenize`.",
           path.string());
  }
  const int64_t expected = int64_t{sizeof header} + int64_t{header.count} * (wide ? 4 : 2);
  if (header.count < 0 || file.size() != expected) {
    refuse("{} has {} bytes, and its header's {} tokens need {}. Copy or write it again.",
           path.string(), file.size(), header.count, expected);
  }
  return {MappedFile(file).memory_at(sizeof header), header.count, wide};
}

TokenShardWriter::TokenShardWriter(const Path& path, int64_t vocab_size)
    : path_(path), file_(path), wide_(vocab_size > 1 << 16) {
  const auto magic = [](const Header& header) { return bytes_of(std::span(&header.magic, 1)); };
  require_replaceable(path, {magic(kNarrow), magic(kWide)}, "a token shard");
  write_header();
}

void TokenShardWriter::append(std::span<const int32_t> ids) {
  count_ += std::ssize(ids);
  if (count_ > std::numeric_limits<int32_t>::max()) {
    refuse("{}: a shard holds fewer than 2^31 tokens. Divide the data among several.",
           path_.string());
  }
  if (wide_) return file_.write(bytes_of(ids));
  const std::vector<uint16_t> narrow(ids.begin(), ids.end());
  file_.write(bytes_of(std::span(narrow)));
}

void TokenShardWriter::commit() {
  write_header();
  file_.commit();
}

void TokenShardWriter::write_header() {
  Header header = wide_ ? kWide : kNarrow;
  header.count = static_cast<int32_t>(count_);
  if (lseek(file_.file().descriptor(), 0, SEEK_SET) != 0) fail("{}: cannot seek.", path_.string());
  file_.write(bytes_of(std::span(&header, 1)));
}

}  // namespace weft
