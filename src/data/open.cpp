#include "data/open.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "data/listing.h"
#include "data/mixture.h"
#include "data/packed_rows.h"
#include "data/prompt_rows.h"
#include "data/prompts.h"
#include "data/row_length.h"
#include "data/token_stream.h"

namespace weft {
namespace {

int64_t held_out_of(int64_t total, double fraction, int64_t least) {
  if (fraction == 0) return 0;
  return std::max<int64_t>(least, std::llround(fraction * static_cast<double>(total)));
}

void note_losses(const DataReport& report, const DataOptions& options) {
  for (const std::string& loss : report.losses) log_line(loss);
  if (report.empty_files > 1) note("Empty files skipped: {}.", report.empty_files);
  if (report.bad > 0) note("Bad records skipped: {}.", report.bad);
  if (report.left_out > 0) note("Records left out, as they are marked: {}.", report.left_out);
  if (!report.unused.empty()) log_line(report.unused_line());
  if (report.truncated + report.too_long > 0) {
    note("Examples longer than {} {}: {} truncated, {} skipped. The longest has {} tokens.",
         options.seq ? "--seq" : "the model's positions,", options.longest_sequence(),
         report.truncated, report.too_long, report.longest);
  }
}

void note_summary(Corpus& corpus, const Dataset& data) {
  const DataReport& report = corpus.report();
  const auto count = [](int64_t number) { return format_count(static_cast<double>(number)); };
  note("{}: {}; {} tokens{}; rows: {}.", corpus.name(), report.shape, count(report.tokens),
       report.kind == DataKind::kStream
           ? ""
           : fmt::format(" in {} examples, {} learned", report.examples,
                         count(report.supervised_tokens)),
       data.rows());
}

void note_overlap(int64_t examples) {
  if (examples > 0) note("Not trained on, since validation has them too: {} examples.", examples);
}

void warn_of_same_data() {
  note("warning: the validation data is the training data, so its loss can't show overfitting.");
}

std::shared_ptr<const TokenStream> read_stream(Corpus& corpus, const RecordFilter& wanted = {}) {
  auto stream = std::make_shared<const TokenStream>(corpus, wanted);
  note_losses(corpus.report(), corpus.options());
  return stream;
}

// Whether a corpus is to be trained on, and so takes its sources' weights.
bool is_trained_on(const Corpus& corpus) { return corpus.options().split == Split::kTrain; }

// Where a part's tail begins.
int64_t tail_of(const DataPart& part, double fraction) {
  return std::max(part.begin, part.end - held_out_of(part.size(), fraction, 2));
}

// Each part of the stream, but for a `fraction` at its end.
std::unique_ptr<Dataset> stream_rows(Corpus& corpus,
                                     const std::shared_ptr<const TokenStream>& stream,
                                     double fraction, int64_t row_length) {
  const DataOptions& options = corpus.options();
  auto data = mix(corpus.parts(), options, is_trained_on(corpus), [&](const DataPart& part) {
    const StreamCut cut{part.begin, tail_of(part, fraction), row_length, options.keep_tail};
    if (const int64_t size = cut.end - cut.begin; cut.rows() == 0) {
      refuse("{} gives {} tokens{}, and one row needs {}. Add data{}.",
             part.name.empty() ? corpus.name() : part.name, size,
             size < part.size() ? " to train on" : "", cut.keep_tail ? 2 : row_length + 1,
             size > 1 ? fmt::format(", or pass --seq {} or less", size - 1) : "");
    }
    return cut_into_rows(stream, cut);
  });
  note_summary(corpus, *data);
  return data;
}

Datasets split_stream(Corpus& corpus, double fraction) {
  const auto stream = read_stream(corpus);
  const int64_t length =
      row_length_for_stream(tail_of({0, stream->size()}, fraction), corpus.options());
  Datasets data{stream_rows(corpus, stream, fraction, length)};
  if (fraction == 0) return data;
  data.validation = mix(corpus.parts(), corpus.options(), false, [&](const DataPart& part) {
    return cut_into_rows(stream, {tail_of(part, fraction), part.end, length, true});
  });
  return data;
}

Datasets stream_beside(Corpus& corpus, Corpus& validation, bool same_files) {
  RecordSet held_out;
  const auto held_stream = read_stream(validation, [&](const Example& document) {
    held_out.insert(checksum_of(document));
    return true;
  });
  int64_t copies = 0;
  const auto stream = read_stream(corpus, [&](const Example& document) {
    const bool is_copy = !same_files && held_out.contains(checksum_of(document));
    copies += is_copy ? 1 : 0;
    return !is_copy;
  });
  note_overlap(copies);
  if (same_files) warn_of_same_data();
  const int64_t length = row_length_for_stream(stream->size(), corpus.options());
  return {stream_rows(corpus, stream, 0, length), stream_rows(validation, held_stream, 0, length)};
}

std::shared_ptr<const ExampleStore> read_examples(Corpus& corpus) {
  const DataReport& report = corpus.report();
  auto store = store_examples(corpus, 0);
  note_losses(report, corpus.options());
  if (report.examples == 0) {
    refuse("{} leaves nothing to learn: every example was skipped. {}.", corpus.name(),
           report.too_long > 0 ? fmt::format("Pass --seq {}", report.longest) : "Fix those above");
  }
  return store;
}

int64_t row_length_for(Corpus& corpus, const ExampleStore& store) {
  return row_length_for_examples(corpus.report().tokens / store.sides(),
                                 ceil_div(store.longest_entry, store.sides()), corpus.options());
}

std::unique_ptr<Dataset> packed(const Corpus& corpus,
                                const std::shared_ptr<const ExampleStore>& store,
                                int64_t row_length, bool is_weighted,
                                const std::function<bool(uint64_t record)>& wanted = {}) {
  return mix(corpus.parts(), corpus.options(), is_weighted, [&](const DataPart& part) {
    return pack_into_rows(store, part, row_length, corpus.options(), wanted);
  });
}

Datasets split_examples(Corpus& corpus, double fraction) {
  const DataOptions& options = corpus.options();
  const auto store = read_examples(corpus);
  const int64_t length = row_length_for(corpus, *store);
  RecordSet held_out;
  for (const DataPart& part : fraction > 0 ? corpus.parts() : std::vector<DataPart>())
    held_out.merge(last_records(*store, part, held_out_of(part.size(), fraction, 1), options));
  const auto part = [&](bool held) {
    return packed(corpus, store, length, !held && is_trained_on(corpus),
                  [&](uint64_t record) { return held_out.contains(record) == held; });
  };
  Datasets data{part(false), fraction > 0 ? part(true) : nullptr};
  if (data.training->rows() == 0) {
    refuse(
        "{} has too few examples ({}) that differ to hold out {} of them. Add data, or hold out "
        "less.",
        corpus.name(), corpus.report().examples, fraction);
  }
  note_summary(corpus, *data.training);
  if (store->prompts && fraction > 0) {
    data.prompts.emplace(select_prompts(
        *store->prompts, options, [&](uint64_t record) { return held_out.contains(record); }));
  }
  return data;
}

Datasets examples_beside(Corpus& corpus, Corpus& validation) {
  const auto store = read_examples(corpus);
  validation.report().kind = corpus.report().kind;  // Labels may have changed it.
  const auto held_store = read_examples(validation);
  RecordSet held_out;
  for (int64_t i = 0; i < held_store->entries.size; ++i)
    held_out.insert(held_store->entries[i].record);
  const int64_t length = row_length_for(corpus, *store);
  Datasets data{packed(corpus, store, length, true,
                       [&](uint64_t record) { return !held_out.contains(record); }),
                packed(validation, held_store, length, false)};
  if (data.training->rows() == 0) {
    warn_of_same_data();
    data.training = packed(corpus, store, length, true);
  }
  note_overlap(store->entries.size - data.training->examples());
  note_summary(corpus, *data.training);
  note_summary(validation, *data.validation);
  if (const std::optional<PromptSet>& kept = held_store->prompts)
    data.prompts.emplace(
        select_prompts(*kept, validation.options(), [](uint64_t) { return true; }));
  return data;
}

void inspect_stream(Corpus& corpus, int64_t shown) {
  DataReport& report = corpus.report();
  const TokenStream stream(corpus);
  const int64_t seq = report.row_length = row_length_for_stream(stream.size(), corpus.options());
  report.rows = StreamCut{0, stream.size(), seq, false}.rows();
  report.supervised_tokens = report.rows * seq;
  for (int64_t row = 0; row < std::min(shown, std::max<int64_t>(report.rows, 1)); ++row) {
    Sequence sequence;
    sequence.ids.resize(std::min(seq + 1, stream.size()));
    stream.read_inputs(row * seq, sequence.ids);
    for (size_t i = 0; i < sequence.ids.size(); ++i) {
      sequence.learned.push_back(i > 0 && report.rows > 0 ? 1 : 0);
    }
    report.first_examples.push_back({{std::move(sequence)}, fmt::format("row {}", row + 1)});
  }
}

Datasets open_rows(const DataOptions& options, double fraction) {
  if (options.kind == DataKind::kPrompts) return open_prompt_rows(options, {}, fraction);
  Corpus corpus(options);
  return corpus.report().kind == DataKind::kStream ? split_stream(corpus, fraction)
                                                   : split_examples(corpus, fraction);
}

}  // namespace

std::unique_ptr<Dataset> open_dataset(const DataOptions& options) {
  return open_rows(options, 0).training;
}

Datasets open_split(const DataOptions& options, double validation_fraction) {
  if (std::isnan(validation_fraction) || validation_fraction <= 0 || validation_fraction >= 1) {
    refuse("the share held out for validation is {}, and must lie between 0 and 1.",
           validation_fraction);
  }
  return open_rows(options, validation_fraction);
}

Datasets open_with_validation(DataOptions options, const std::vector<DataSource>& sources) {
  DataOptions held_out = options;
  held_out.sources = sources;
  held_out.split = Split::kValidation;
  held_out.shuffle = false;
  held_out.keep_tail = true;
  options.keeps_prompts = false;

  const auto is_held_out = [&](const Path& file) {
    return std::ranges::any_of(sources, [&](const DataSource& source) {
      return !source.first && std::ranges::any_of(source.files, [&](const Path& held) {
        std::error_code is_pipe;
        return equivalent(file, held, is_pipe);
      });
    });
  };
  std::vector<DataSource> others = options.sources = list_sources(options.files, options.split);
  for (DataSource& source : others) std::erase_if(source.files, is_held_out);
  std::erase_if(others, [](const DataSource& source) { return source.files.empty(); });
  if (!others.empty()) options.sources = others;
  if (options.kind == DataKind::kPrompts) return open_prompt_rows(options, held_out, 0);

  Corpus corpus(options);
  held_out.kind = corpus.report().kind;
  Corpus validation(held_out);
  return held_out.kind == DataKind::kStream ? stream_beside(corpus, validation, others.empty())
                                            : examples_beside(corpus, validation);
}

std::optional<DataKind> foresee_kind(const DataOptions& options) {
  if (options.kind) return options.kind;
  if (local_places(options.files).size() < options.files.size()) return {};
  try {
    if (!std::filesystem::is_regular_file(list_data_files(options.files, options.split).front()))
      return {};
    return Corpus(options).report().kind;
  } catch (const InputError&) {
    return {};  // The error is reported when the data is really read.
  }
}

DataReport inspect_data(const DataOptions& options, int64_t shown) {
  if (options.kind == DataKind::kPrompts)
    refuse("prompts have no rows until they are answered. To see that, use weft generate --data.");
  Corpus corpus(options);
  DataReport& report = corpus.report();
  if (report.kind == DataKind::kStream) {
    inspect_stream(corpus, shown);
  } else {
    const auto store = store_examples(corpus, shown);
    report.row_length = row_length_for(corpus, *store);
    if (report.examples > 0) report.rows = packed(corpus, store, report.row_length, true)->rows();
  }
  if (report.rows == 0) note("{} gives no row, so training would refuse it.", corpus.name());
  return report;
}

DataReport write_token_shard(DataOptions options, const Path& shard) {
  options.kind = DataKind::kStream;
  for (const Path& file : list_data_files(options.files, options.split)) {
    if (std::error_code absent; std::filesystem::equivalent(file, shard, absent)) {
      refuse("{} is both the data and the shard to write. Choose another --out.", shard.string());
    }
  }
  Corpus corpus(options);
  TokenShardWriter writer(shard, options.vocab_size);
  const auto copy_shard = [&](const Source& source) {
    std::vector<int32_t> ids;
    for (int64_t at = 0; at < source.shard->count; at += std::ssize(ids)) {
      ids.resize(std::min(kMiB, source.shard->count - at));
      source.shard->copy(at, ids);
      Corpus::check_ids(ids, options.vocab_size, source.path.string(), at);
      writer.append(ids);
    }
  };
  tokenize_corpus(corpus, [&](std::span<const int32_t> ids) { writer.append(ids); }, copy_shard);
  note_losses(corpus.report(), options);
  if (corpus.report().tokens == 0) refuse("{} has no good record. Fix those above.", corpus.name());
  writer.commit();
  return corpus.report();
}

}  // namespace weft
