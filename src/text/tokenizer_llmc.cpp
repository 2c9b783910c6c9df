// llm.c's tokenizer file: 256 int32 (magic, version, count, end-of-text id), then each token as a
// length byte and its bytes. It has no merges, so it can only decode.

#include <fcntl.h>

#include <cstring>

#include "core/error.h"
#include "core/units.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

constexpr int32_t kMagic = 20240328;
constexpr int32_t kGpt2EndOfText = 50256;  // Version 1 has no field for it.

}  // namespace

bool is_llmc_tokenizer(const Path& path) {
  int32_t magic = 0;
  File(path, O_RDONLY).read({reinterpret_cast<char*>(&magic), sizeof(magic)});
  return magic == kMagic;
}

Pipeline read_llmc_tokenizer(const Path& path) {
  const std::string contents = read_file(path, 256 * kMiB);
  std::string_view rest = contents;
  const auto take = [&](size_t bytes) {
    if (bytes > rest.size()) refuse("{} is cut short. Copy or export it again.", path.string());
    return std::exchange(rest, rest.substr(bytes)).substr(0, bytes);
  };
  std::array<int32_t, 256> header{};
  std::memcpy(header.data(), take(sizeof(header)).data(), sizeof(header));
  const int32_t version = header[1];
  const int32_t count = header[2];
  const int32_t end_of_text = version == 1 ? kGpt2EndOfText : header[3];
  if (version != 1 && version != 2) {
    refuse("{} has version {}, and 1 and 2 are known.", path.string(), version);
  }
  if (count > kMaxTokens || end_of_text < 0 || end_of_text >= count) {
    refuse("{} is damaged: it claims {} tokens and the end-of-text id {}.", path.string(), count,
           end_of_text);
  }

  TokenTable vocabulary;
  for (int32_t id = 0; id < count; ++id) {
    vocabulary.add(spell_bytes(take(static_cast<uint8_t>(take(1)[0]))), id);
  }
  Pipeline pipeline{.source = path.string(),
                    .can_encode = false,
                    .model = Bpe(std::move(vocabulary), {}, {}),
                    .decoder = {.byte_level = true},
                    .special = std::vector<bool>(count),
                    .bos = end_of_text,
                    .eos = end_of_text};
  pipeline.special[end_of_text] = true;
  return pipeline;
}

}  // namespace weft
