#include "data/example_store.h"

#include <algorithm>

#include "core/error.h"
#include "data/example_encoder.h"
#include "formats/checksum.h"

namespace weft {
namespace {

// Whether a pair has two sides, and they differ.
bool states_a_preference(const std::vector<Sequence>& sequences) {
  const auto rejected = std::ranges::find(sequences, true, &Sequence::rejected);
  return rejected != sequences.begin() && rejected != sequences.end() &&
         !std::ranges::equal(std::span(sequences.begin(), rejected),
                             std::span(rejected, sequences.end()), {}, &Sequence::ids,
                             &Sequence::ids);
}

// Cuts each sequence to --seq, and counts what is lost. False if the example is to be skipped.
bool make_fit(Example& example, const DataOptions& options, DataReport& report) {
  const int64_t limit = options.longest_sequence();
  int64_t length = 0;
  for (Sequence& sequence : example.sequences) {
    const int64_t size = std::ssize(sequence.ids);
    length = std::max(length, size);
    sequence.ids.resize(std::min(size, limit));
    sequence.learned.resize(sequence.ids.size());
  }
  report.count_length(length);
  if (length <= limit) return true;

  const size_t emptied =
      std::erase_if(example.sequences, [](const Sequence& s) { return s.supervised() == 0; });
  std::string_view pointless;
  if (report.kind == DataKind::kPairs ? emptied > 0 : example.sequences.empty()) {
    pointless = ", and its reply starts past --seq";
  } else if (report.kind == DataKind::kPairs && !states_a_preference(example.sequences)) {
    pointless = ", and its sides differ only past --seq";
  }
  const bool kept = options.overlong == Overlong::kTruncate && pointless.empty();
  report.count_loss(
      kept ? report.truncated : report.too_long, example.where,
      fmt::format("it has {} tokens{}. {}.", length, pointless, kept ? "Truncated" : "Skipped"));
  return kept;
}

}  // namespace

uint64_t checksum_of(const Example& example) {
  Checksum sum;
  for (const Sequence& sequence : example.sequences) {
    sum.add(std::ssize(sequence.ids));
    sum.add(bytes_of(std::span(sequence.ids)));
  }
  return sum.value();
}

void ExampleStore::append_entry(int64_t index, Batch& batch) const {
  const Entry& entry = entries[index];
  const int32_t* next = &tokens[entry.first];
  for (int32_t left = entry.sequences - 1; left >= 0; --left) {
    const bool rejected = *next < 0;
    const std::span ids(next + 1, std::abs(*next));
    for (size_t i = 0; i < ids.size(); ++i) {
      batch.tokens.push_back(ids[i] < 0 ? ~ids[i] : ids[i]);
      batch.targets.push_back(i + 1 < ids.size() && ids[i + 1] >= 0 ? ids[i + 1] : kNoTarget);
    }
    batch.starts.push_back(static_cast<int32_t>(batch.size()));
    next += 1 + ids.size();
    if (kind == DataKind::kLabelled) batch.is_desirable.push_back(!rejected);
    if (kind != DataKind::kExamples && (left == 0 || (*next < 0) != rejected))
      batch.side_starts.push_back(batch.starts.back());
  }
}

std::shared_ptr<const ExampleStore> store_examples(Corpus& corpus, int64_t shown) {
  DataReport& report = corpus.report();
  auto store = std::make_shared<ExampleStore>(ExampleStore{report.kind});
  if (corpus.options().keeps_prompts) store->prompts.emplace();
  std::optional<ExampleEncoder> encoder;
  Spool<int32_t> tokens;
  Spool<ExampleStore::Entry> entries;
  Checksum sum;
  bool has_bad = false;

  const auto add_entry = [&](std::span<Sequence> sequences, uint64_t record) {
    ExampleStore::Entry entry{tokens.size(), 0, static_cast<int32_t>(sequences.size()), record};
    for (Sequence& sequence : sequences) {
      const auto length = static_cast<int32_t>(sequence.ids.size());
      for (int32_t i = 0; i < length; ++i) {
        int32_t& id = sequence.ids[i];
        const bool learned = sequence.learned[i] != 0;
        if (id >= std::ssize(store->uses)) store->uses.resize(id + 1);
        store->uses[id] = std::max(store->uses[id], learned ? TokenUse::kLearned : TokenUse::kRead);
        if (!learned) id = ~id;
      }
      tokens.append(sequence.rejected ? -length : length);
      tokens.append(sequence.ids);
      entry.size += length;
      report.tokens += length;
      report.supervised_tokens += sequence.supervised();
      sum.add(bytes_of(std::span(sequence.ids)));
      sum.add(report.tokens);
      if (!sequence.rejected || report.kind == DataKind::kPairs) continue;
      has_bad = true;
      sum.add("bad");
    }
    entries.append(entry);
    store->longest_entry = std::max<int64_t>(store->longest_entry, entry.size);
  };
  const auto keep = [&](Example& example) {
    if (!make_fit(example, corpus.options(), report)) return;
    if (report.examples++ < shown) report.first_examples.push_back(example);
    const uint64_t record = example.prompt.example = checksum_of(example);
    if (store->prompts) store->prompts->append(example.prompt);
    if (report.kind == DataKind::kPairs) return add_entry(example.sequences, record);
    for (Sequence& sequence : example.sequences) add_entry({&sequence, 1}, record);
  };
  const auto encode = [&](const Json& fields, Example& example) {
    example.sequences = encoder->encode(fields);
    try {
      if (store->prompts) encoder->find_prompt(fields, example.prompt);
    } catch (const InputError& error) {
      example.prompt.fault = error.what();  // It matters only if the record is held out.
    }
  };
  while (std::optional<Source> source = corpus.next_source()) {
    if (!source->records) {
      refuse("{} holds {}, and {} needs records, as in a .jsonl, .csv or .parquet file.",
             source->path.string(), source->shard ? "tokens" : "plain text",
             default_objective(report.kind));
    }
    if (!encoder) encoder.emplace(corpus);
    corpus.read_records(*source, encode, keep);
    corpus.mark_end(entries.size());
  }
  encoder->finish();
  if (has_bad && report.kind == DataKind::kExamples)
    note("Some replies are labelled as bad, which calls for KTO. --objective sft leaves them out.");
  if (has_bad) store->kind = report.kind = DataKind::kLabelled;
  if (report.kind == DataKind::kLabelled && !has_bad && corpus.options().split == Split::kTrain) {
    refuse("KTO needs replies whose label is false, and {} has none. Use --objective sft.",
           corpus.name());
  }
  store->tokens = tokens.map();
  store->entries = entries.map();
  store->fingerprint = sum.value();
  store->chat_form = encoder->chat_form();
  report.new_template = store->chat_form.new_template;
  return store;
}

}  // namespace weft
