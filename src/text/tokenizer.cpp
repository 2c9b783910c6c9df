#include "text/tokenizer.h"

#include <numeric>

#include "core/error.h"
#include "core/parallel.h"
#include "text/tokenizer_files.h"
#include "text/utf8.h"

namespace weft {
namespace {

constexpr size_t kPartBytes = 64 << 10;  // One thread's share of a long text.
constexpr size_t kPartsPerThread = 16;   // How much a StreamEncoder buffers before it encodes.

void check_encodable(const Pipeline& pipeline, std::string_view text, size_t offset) {
  if (!pipeline.can_encode) {
    refuse(
        "{} is an llm.c tokenizer, which has no merges and can only decode. Use a tokenizer.json.",
        pipeline.source);
  }
  if (const size_t valid = utf8::valid_size(text); valid < text.size()) {
    refuse("the text is not UTF-8 at byte {} (0x{:02X}). Save it as UTF-8.", offset + valid,
           static_cast<uint8_t>(text[valid]));
  }
}

void append(std::vector<int32_t>& out, std::span<const int32_t> ids) {
  out.insert(out.end(), ids.begin(), ids.end());
}

// Encodes the bytes that stand at `offset` in a text, on all threads.
void encode_stretch(const Pipeline& pipeline, std::string_view text, size_t offset,
                    EncodeOptions options, std::vector<int32_t>& out) {
  const auto encode_part = [&](size_t begin, size_t end, std::vector<int32_t>& ids) {
    const TextPiece part{.text = text.substr(begin, end - begin),
                         .start = offset + begin == 0 ? Start::kText : Start::kContinued};
    check_encodable(pipeline, part.text, offset + begin);
    pipeline.encode(part, {.ids = ids, .parse_special = options.parse_special});
  };
  if (options.add_special && offset == 0) append(out, pipeline.prefix);
  if (text.size() < 2 * kPartBytes) return encode_part(0, text.size(), out);

  std::vector<size_t> cuts = {0};
  while (const auto cut = pipeline.find_cut(text, cuts.back() + kPartBytes, text.size())) {
    cuts.push_back(*cut);
  }
  cuts.push_back(text.size());
  std::vector<std::vector<int32_t>> parts(cuts.size() - 1);
  parallel_for(std::ssize(parts), 1,
               [&](int64_t i, int64_t) { encode_part(cuts[i], cuts[i + 1], parts[i]); });
  for (const auto& part : parts) append(out, part);
}

}  // namespace

Tokenizer Tokenizer::load(const Path& folder_or_file) {
  const Path& path = folder_or_file;
  return Tokenizer(
      std::make_shared<Pipeline>(std::filesystem::is_directory(path) ? read_tokenizer_folder(path)
                                 : is_llmc_tokenizer(path)           ? read_llmc_tokenizer(path)
                                                                     : read_tokenizer_json(path)));
}

bool Tokenizer::exists_in(const Path& folder) {
  return std::filesystem::is_regular_file(folder / "tokenizer.json");
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  std::vector<int32_t> ids;
  encode_stretch(*pipeline_, text, 0, options, ids);
  if (options.add_special) append(ids, pipeline_->suffix);
  return ids;
}

Tokenizer::Located Tokenizer::encode_located(std::string_view text, TextGuard guard,
                                             size_t from) const {
  if (text.size() > UINT32_MAX) refuse("a text of {} bytes is too long to locate.", text.size());
  text.remove_prefix(from);
  check_encodable(*pipeline_, text, from);
  std::vector<uint32_t> origins(text.size());
  std::iota(origins.begin(), origins.end(), from);
  Located result;
  pipeline_->encode({text, origins.data(), from == 0 ? Start::kText : Start::kContinued},
                    {.ids = result.ids, .places = &result.places, .guard = guard});
  return result;
}

size_t Tokenizer::late_cut(std::string_view start) const {
  size_t end = start.size() - std::min(start.size(), pipeline_->cut_reach());
  for (size_t window = 16; end > 0; window *= 2) {
    const size_t begin = end - std::min(end, window);
    if (const auto cut = pipeline_->find_cut(start, begin, end)) return *cut;
    end = begin;
  }
  return 0;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special) const {
  const TokenDecoder& decoder = pipeline_->decoder;
  std::string bytes;
  // Fallback bytes that aren't UTF-8 as a whole run each become U+FFFD, as in `tokenizers`.
  size_t run = 0;
  const auto end_run = [&] {
    const size_t size = bytes.size() - run;
    if (utf8::valid_size(std::string_view(bytes).substr(run)) == size) return;
    bytes.resize(run);
    for (size_t i = 0; i < size; ++i) bytes += utf8::kReplacement;
  };
  bool is_first = true;
  for (const int32_t id : ids) {
    const std::string_view spelling = token(id);
    if (spelling.empty() || (skip_special && is_special(id))) continue;
    const bool in_run = decoder.byte_fallback && byte_of_fallback_token(spelling);
    if (!in_run) end_run();
    bytes += decoder.bytes_of(spelling, std::exchange(is_first, false));
    if (!in_run) run = bytes.size();
  }
  end_run();
  return utf8::repair(bytes);
}

int64_t Tokenizer::size() const {
  return std::max(pipeline_->model.vocabulary().end(), pipeline_->added.end());
}

std::optional<int32_t> Tokenizer::bos() const { return pipeline_->bos; }
std::optional<int32_t> Tokenizer::eos() const { return pipeline_->eos; }

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  const auto added = pipeline_->added.id_of(token);
  return added ? added : pipeline_->model.vocabulary().id_of(token);
}

std::string_view Tokenizer::token(int32_t id) const {
  const std::string_view added = pipeline_->added.token(id);
  return added.empty() ? pipeline_->model.vocabulary().token(id) : added;
}

bool Tokenizer::is_added(int32_t id) const { return !pipeline_->added.token(id).empty(); }

std::string Tokenizer::bytes(int32_t id) const {
  return token(id).empty() ? "" : pipeline_->decoder.bytes_of(token(id), false);
}

bool Tokenizer::is_special(int32_t id) const {
  return id >= 0 && id < std::ssize(pipeline_->special) && pipeline_->special[id];
}

StreamEncoder::StreamEncoder(const Tokenizer& tokenizer, EncodeOptions options)
    : tokenizer_(tokenizer), options_(options) {}

void StreamEncoder::feed(std::string_view text, std::vector<int32_t>& out) {
  const Pipeline& pipeline = *tokenizer_.pipeline_;
  pending_ += text;
  const size_t batch = kPartBytes * kPartsPerThread * thread_count();
  if (pending_.size() < searched_ + batch + pipeline.cut_reach()) return;

  // A cut near the end, but far enough from it that later text can't affect it.
  const size_t limit = pending_.size() - pipeline.cut_reach();
  std::optional<size_t> cut;
  for (size_t end = limit; !cut && end > searched_; end -= std::min(end, kPartBytes)) {
    cut = pipeline.find_cut(pending_, end - std::min(end, kPartBytes), end);
  }
  searched_ = cut ? 0 : limit;
  if (!cut) return;
  encode_stretch(pipeline, std::string_view(pending_).substr(0, *cut), encoded_, options_, out);
  encoded_ += *cut;
  pending_.erase(0, *cut);
}

void StreamEncoder::finish(std::vector<int32_t>& out) {
  const std::string rest = std::exchange(pending_, {});
  searched_ = 0;
  encode_stretch(*tokenizer_.pipeline_, rest, std::exchange(encoded_, 0), options_, out);
  if (options_.add_special) append(out, tokenizer_.pipeline_->suffix);
}

StreamDecoder::StreamDecoder(const Tokenizer& tokenizer, std::span<const int32_t> prompt)
    : tokenizer_(tokenizer) {
  for (const int32_t id : prompt) push(id);
}

std::string StreamDecoder::push(int32_t id) {
  const std::string_view spelling = tokenizer_.token(id);
  if (spelling.empty()) return "";
  unfinished_ += tokenizer_.pipeline_->decoder.bytes_of(spelling, std::exchange(at_start_, false));
  const size_t ready = unfinished_.size() - utf8::unfinished_size(unfinished_);
  std::string text = utf8::repair(std::string_view(unfinished_).substr(0, ready));
  unfinished_.erase(0, ready);
  return text;
}

std::string StreamDecoder::finish() { return utf8::repair(std::exchange(unfinished_, {})); }

}  // namespace weft
