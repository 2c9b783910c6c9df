#include "data/example_store.h"

#include <algorithm>

#include "core/error.h"
#include "data/example_encoder.h"
#include "data/packer.h"
#include "data/sampler.h"
#include "formats/checksum.h"

namespace weft {
namespace {

constexpr int64_t kWindow = 1 << 14;  // The examples that are packed together.

// Cuts each sequence to --seq, and counts what is lost. False if the example is to be skipped.
bool make_fit(Example& example, const DataOptions& options, DataReport& report) {
  int64_t length = 0;
  for (Sequence& sequence : example.sequences) {
    const int64_t size = std::ssize(sequence.ids);
    length = std::max(length, size);
    sequence.ids.resize(std::min(size, options.seq));
    sequence.learned.resize(sequence.ids.size());
  }
  report.count_length(length);
  if (length <= options.seq) return true;

  const bool emptied = std::ranges::count(example.sequences, 0, &Sequence::supervised) > 0;
  const bool kept = options.overlong == Overlong::kTruncate && !emptied;
  report.count_loss(kept ? report.truncated : report.too_long, example.where,
                    fmt::format("it has {} tokens{}. {}.", length,
                                emptied ? ", and its reply starts past --seq" : "",
                                kept ? "Truncated" : "Skipped"));
  return kept;
}

class PackedRows : public Dataset {
 public:
  PackedRows(std::shared_ptr<const ExampleStore> store, int64_t begin, int64_t end,
             const DataOptions& options)
      : store_(std::move(store)) {
    const Sampler order(store_->entries.size, RandomKey{options.seed}.with("examples").state,
                        options.shuffle);
    const int64_t capacity = options.seq * (store_->objective == Objective::kDpo ? 2 : 1);
    const Packing in_rows = options.shuffle ? Packing::kTight : Packing::kInOrder;
    Spool<int64_t> members, starts;
    Checksum sum;
    sum.add(static_cast<int64_t>(store_->fingerprint));
    starts.append(0);

    std::vector<int64_t> window, lengths;
    for (int64_t next = begin; next < end; window.clear(), lengths.clear()) {
      while (next < end && std::ssize(window) < kWindow) {
        window.push_back(order.row_at(next++));
        lengths.push_back(store_->entries[window.back()].size());
      }
      for (const auto& row : pack(lengths, capacity, options.no_pack ? Packing::kNone : in_rows)) {
        int64_t tokens = 0;
        for (const int32_t item : row) {
          members.append(window[item]);
          sum.add(window[item]);
          tokens += lengths[item];
        }
        starts.append(members.size());
        sum.add(-tokens);
        row_tokens_ = std::max(row_tokens_, tokens);
      }
    }
    members_ = members.map();
    starts_ = starts.map();
    fingerprint_ = sum.value();
  }

  Objective objective() const override { return store_->objective; }
  int64_t rows() const override { return starts_.size - 1; }
  int64_t row_tokens() const override { return row_tokens_; }
  uint64_t fingerprint() const override { return fingerprint_; }
  ChatForm chat_form() const override { return store_->chat_form; }

  void append_row(int64_t row, Batch& batch) const override {
    if (row < 0 || row >= rows()) fail("row {} is not among the {} rows", row, rows());
    for (int64_t member = starts_[row]; member < starts_[row + 1]; ++member) {
      const ExampleStore::Entry& entry = store_->entries[members_[member]];
      const int32_t* tokens = &store_->tokens[entry.first];
      for (const int32_t length : entry.lengths) {
        for (int32_t i = 0; i < length; ++i) {
          batch.tokens.push_back(tokens[i] < 0 ? ~tokens[i] : tokens[i]);
          batch.targets.push_back(i + 1 < length && tokens[i + 1] >= 0 ? tokens[i + 1] : kNoTarget);
        }
        if (length > 0) batch.starts.push_back(static_cast<int32_t>(batch.size()));
        tokens += length;
      }
    }
  }

 private:
  std::shared_ptr<const ExampleStore> store_;
  Spooled<int64_t> members_;  // Examples, row after row.
  Spooled<int64_t> starts_;   // Row i has members_[starts_[i], starts_[i + 1]).
  int64_t row_tokens_ = 0;
  uint64_t fingerprint_;
};

}  // namespace

std::shared_ptr<const ExampleStore> store_examples(Corpus& corpus, int64_t shown) {
  DataReport& report = corpus.report();
  std::optional<ExampleEncoder> encoder;
  Spool<int32_t> tokens;
  Spool<ExampleStore::Entry> entries;
  Checksum sum;

  const auto keep = [&](Example& example) {
    if (!make_fit(example, corpus.options(), report)) return;
    if (report.examples++ < shown) report.first_examples.push_back(example);
    ExampleStore::Entry entry{tokens.size()};
    for (size_t side = 0; Sequence & sequence : example.sequences) {
      for (size_t i = 0; i < sequence.ids.size(); ++i) {
        if (sequence.learned[i] == 0) sequence.ids[i] = ~sequence.ids[i];
      }
      tokens.append(sequence.ids);
      sum.add(bytes_of(std::span(sequence.ids)));
      sum.add(tokens.size());
      entry.lengths.at(side++) = static_cast<int32_t>(sequence.ids.size());
      report.supervised_tokens += sequence.supervised();
    }
    entries.append(entry);
    report.tokens = tokens.size();
  };
  while (std::optional<Source> source = corpus.next_source()) {
    if (!source->records) {
      refuse("{} holds {}, and {} needs records: .jsonl, .json, .csv, .tsv or .parquet.",
             source->path.string(), source->shard ? "tokens" : "plain text",
             name_of(report.objective));
    }
    if (!encoder) encoder.emplace(corpus);
    corpus.read_records(*source, [&](const Json& fields) { return encoder->encode(fields); }, keep);
  }
  encoder->warn_of_two_forms();
  return std::make_shared<const ExampleStore>(ExampleStore{
      report.objective, tokens.map(), entries.map(), sum.value(), encoder->chat_form()});
}

std::unique_ptr<Dataset> pack_into_rows(std::shared_ptr<const ExampleStore> store, int64_t begin,
                                        int64_t end, const DataOptions& options) {
  return std::make_unique<PackedRows>(std::move(store), begin, end, options);
}

}  // namespace weft
