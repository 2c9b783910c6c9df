#include "data/token_stream.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/spool.h"
#include "formats/checksum.h"

namespace weft {
namespace {

// Shards may hold terabytes, so only this many of their tokens are read before training starts. The
// rest are checked when their rows are read.
constexpr int64_t kShardTokensReadAhead = 1 << 25;
constexpr int64_t kShardBytesChecksummed = 2048 * kMiB;
constexpr int64_t kPiece = 1 << 16;

using Take = std::function<void(std::span<const int32_t>)>;

void tokenize_text(Corpus& corpus, Source& source, const Take& take) {
  const std::string name = source.path.string();
  StreamEncoder encoder(corpus.tokenizer());
  std::vector<int32_t> ids;
  int64_t count = 0;
  for (bool more = true; more; ids.clear()) {
    const std::string_view piece = source.text->peek();
    more = !piece.empty();
    try {
      more ? encoder.feed(piece, ids) : encoder.finish(ids);
    } catch (const InputError& error) {
      refuse("{}: {}", name, error.what());
    }
    source.text->skip(piece.size());
    Corpus::check_ids(ids, corpus.options().vocab_size, name, count);
    count += std::ssize(ids);
    take(ids);
    corpus.show_progress(source);
  }
}

void tokenize_records(Corpus& corpus, Source& source, const std::function<void(Example&)>& take) {
  const Tokenizer& tokenizer = corpus.tokenizer();
  const int32_t end = corpus.end_token();
  const auto encode = [&](const Json& fields, Example& document) {
    document.sequences.push_back({tokenizer.encode(text_of(fields.at("text"), "text"))});
    document.sequences[0].ids.push_back(end);
  };
  corpus.read_records(source, encode, take);
}

class StreamRows : public Dataset {
 public:
  StreamRows(std::shared_ptr<const TokenStream> stream, StreamCut cut)
      : stream_(std::move(stream)), cut_(cut) {}

  DataKind kind() const override { return DataKind::kStream; }
  int64_t rows() const override { return cut_.rows(); }
  int64_t row_length() const override { return cut_.seq; }
  int64_t row_tokens() const override { return inputs_in(0); }
  uint64_t shards_checksum() const override { return stream_->shards_checksum(); }

  void append_row(int64_t row, Batch& batch) const override {
    const int64_t first = cut_.begin + row * cut_.seq, start = batch.size();
    batch.tokens.resize(start + inputs_in(row));
    batch.targets.resize(batch.size());
    stream_->read_inputs(first, std::span(batch.tokens).subspan(start));
    stream_->read(first + 1, std::span(batch.targets).subspan(start));
    batch.starts.push_back(static_cast<int32_t>(batch.size()));
  }

  uint64_t fingerprint() const override {
    Checksum sum;
    for (const int64_t number :
         {static_cast<int64_t>(stream_->fingerprint()), cut_.begin, cut_.end, cut_.seq, rows()}) {
      sum.add(number);
    }
    return sum.value();
  }

 private:
  int64_t inputs_in(int64_t row) const {
    return std::min(cut_.seq, cut_.end - 1 - cut_.begin - row * cut_.seq);
  }

  std::shared_ptr<const TokenStream> stream_;
  StreamCut cut_;
};

}  // namespace

void tokenize_corpus(Corpus& corpus, const Take& take,
                     const std::function<void(const Source&)>& take_shard,
                     const RecordFilter& wanted) {
  DataReport& report = corpus.report();
  const auto take_counted = [&](std::span<const int32_t> ids) {
    report.tokens += std::ssize(ids);
    take(ids);
  };
  const auto count_example = [&](int64_t length) {
    ++report.examples;
    report.count_length(length);
  };
  bool after_text = false;
  while (std::optional<Source> source = corpus.next_source()) {
    if (after_text) take_counted(std::vector{corpus.end_token()});
    after_text = source->text.has_value();
    const int64_t before = report.tokens;
    if (source->records) {
      tokenize_records(corpus, *source, [&](Example& document) {
        if (wanted && !wanted(document)) return;
        take_counted(document.sequences[0].ids);
        count_example(std::ssize(document.sequences[0].ids));
      });
      corpus.mark_end(report.tokens);
      continue;
    }
    if (source->text) {
      tokenize_text(corpus, *source, take_counted);
    } else {
      report.tokens += source->shard->count;
      take_shard(*source);
    }
    if (report.tokens == before) {
      refuse("{} is empty. Fill it, or leave it out.", source->path.string());
    }
    count_example(report.tokens - before);
    corpus.mark_end(report.tokens);
  }
}

TokenStream::TokenStream(Corpus& corpus, const RecordFilter& wanted)
    : vocab_size_(corpus.options().vocab_size), row_start_(corpus.options().row_start) {
  Checksum sum;
  std::optional<Spool<int32_t>> spool;  // What was tokenized since the last shard.
  const auto end_spool = [&] {
    if (spool && spool->size() > 0) add({spool->map().memory, spool->size()}, "");
    spool.reset();
  };
  const auto take = [&](std::span<const int32_t> ids) {
    if (!spool) spool.emplace();
    spool->append(ids);
    sum.add(bytes_of(ids));
  };
  const auto take_shard = [&](const Source& source) {
    end_spool();
    const int64_t end =
        size_ + std::min(source.shard->count, kShardTokensReadAhead / corpus.files());
    int64_t at = size_;
    add(*source.shard, source.path.string());
    for (std::vector<int32_t> ids; at < end; at += kPiece) {
      ids.resize(std::min(kPiece, end - at));
      read(at, ids);
      sum.add(bytes_of(std::span(ids)));
    }
  };
  tokenize_corpus(corpus, take, take_shard, wanted);
  end_spool();
  fingerprint_ = sum.value();
}

// Checksums all of each shard or, past the limit, evenly spaced pieces of it. They are read and not
// mapped, so that they don't stay in this process's memory.
uint64_t TokenStream::shards_checksum() const {
  int64_t bytes = 0;
  for (const Part& part : parts_)
    bytes += part.name.empty() ? 0 : static_cast<int64_t>(std::filesystem::file_size(part.name));
  const int64_t stride = kMiB * ceil_div(bytes, kShardBytesChecksummed);
  Checksum sum;
  std::string piece(kMiB, 0);
  for (const Part& part : parts_) {
    if (part.name.empty()) continue;
    File file(part.name, O_RDONLY);
    for (int64_t end = file.size(); end > 0; end -= stride) {
      lseek(file.descriptor(), std::max<int64_t>(end - kMiB, 0), SEEK_SET);
      sum.add(std::string_view(piece.data(), file.read(piece)));
    }
  }
  return sum.value();
}

void TokenStream::add(MappedTokens tokens, std::string name) {
  const int64_t start = std::exchange(size_, size_ + tokens.count);
  parts_.push_back({start, std::move(tokens), std::move(name)});
}

void TokenStream::read(int64_t first, std::span<int32_t> out) const {
  if (first < 0 || first + std::ssize(out) > size_) fail("token {} is outside the stream", first);
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::start) - 1; !out.empty();
       ++part) {
    const int64_t offset = first - part->start;
    const auto piece = out.first(std::min<int64_t>(part->tokens.count - offset, std::ssize(out)));
    part->tokens.copy(offset, piece);
    Corpus::check_ids(piece, vocab_size_, part->name, offset);
    first += std::ssize(piece);
    out = out.subspan(piece.size());
  }
}

void TokenStream::read_inputs(int64_t first, std::span<int32_t> out) const {
  read(first, out);
  if (row_start_ && !out.empty()) out[0] = *row_start_;
}

int64_t StreamCut::rows() const {
  const int64_t inputs = std::max<int64_t>(end - begin - 1, 0);
  return keep_tail ? ceil_div(inputs, seq) : inputs / seq;
}

std::unique_ptr<Dataset> cut_into_rows(std::shared_ptr<const TokenStream> stream, StreamCut cut) {
  return std::make_unique<StreamRows>(std::move(stream), cut);
}

}  // namespace weft
