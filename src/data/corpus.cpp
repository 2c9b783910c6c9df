#include "data/corpus.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>

#include "core/parallel.h"
#include "data/listing.h"

namespace weft {
namespace {

constexpr size_t kRecordsToFindShape = 100;
constexpr int64_t kBytesPerThread = kMiB;
// Added to each record's size, to limit batches of tiny records.
constexpr int64_t kRecordOverhead = 256;

std::vector<Record> next_batch(Records& records, int64_t bytes) {
  std::vector<Record> batch;
  while (bytes > 0) {
    std::optional<Record> record = records();
    if (!record) break;
    bytes -= record->bytes + kRecordOverhead;
    batch.push_back(std::move(*record));
  }
  return batch;
}

constexpr size_t kMaxNamed = 50, kMaxNameBytes = 40;

std::vector<std::string> unused_columns(const Columns::Match& match, const Json& record) {
  std::vector<std::string> unused;
  for (const auto& [column, value] : record.items()) {
    if (std::ranges::count(match.column_of, column, [](auto& f) { return f.second; }) == 0)
      unused.push_back(column);
  }
  return unused;
}

// "questions and answers (question, answer as completion; not used: id)"
std::string describe(const Columns::Match& match, const Json& record) {
  std::vector<std::string> used, unused = unused_columns(match, record);
  for (const auto& [column, value] : record.items()) {
    const auto field = std::ranges::find(match.column_of, column, [](auto& f) { return f.second; });
    if (field != match.column_of.end())
      used.push_back(field->first == folded(column) ? column : column + " as " + field->first);
  }
  for (std::string& name : unused) name.resize(std::min(name.size(), kMaxNameBytes));
  if (const size_t count = unused.size(); count > kMaxNamed) {
    unused.resize(kMaxNamed);
    unused.push_back(fmt::format("and {} more", count - kMaxNamed));
  }
  return fmt::format("{} ({}{}{})", match.shape->name, fmt::join(used, ", "),
                     unused.empty() ? "" : "; not used: ", fmt::join(unused, ", "));
}

}  // namespace

Corpus::Corpus(const DataOptions& options)
    : options_(options),
      sources_(options.sources.empty() ? list_sources(options.files, options.split)
                                       : options.sources) {
  for (const DataSource& source : sources_) {
    for (const Path& file : source.files) files_.emplace_back(file, parts_.size());
    std::vector<std::string> renames = options.columns;
    std::ranges::copy(source.columns, std::back_inserter(renames));
    columns_.emplace_back(renames, options.kind, options.chat, options.needs_replies);
    parts_.push_back({.name = source.name, .weight = source.weight});
  }
  first_ = next_source();
  if (!first_) {
    refuse("{} {} empty. Name a file that holds data.", name(), files() == 1 ? "is" : "are");
  }
  report_.files = files();
  report_.shape = first_->shard ? "tokens" : "text";
  if (first_->records) find_shape(*first_);
  report_.kind = options.kind.value_or(report_.kind);
}

std::string Corpus::name() const {
  const std::string first = files_.front().first.string();
  return files() == 1 ? first : fmt::format("{} and {} more", first, files() - 1);
}

// Looks ahead to the first record of a known shape, and then puts the records back.
void Corpus::find_shape(Source& source) {
  std::deque<Record> seen;
  std::string first_fault;
  for (bool found = false; !found;) {
    std::optional<Record> record = source.records();
    if (!record || seen.size() == kRecordsToFindShape) refuse("{}", first_fault);
    seen.push_back(*record);
    try {
      const Json parsed = record->parse();
      const Columns::Match match = columns_[part_].match(parsed);
      report_.kind = match.shape->kind;
      report_.shape = describe(match, parsed);
      for (const std::string& column : unused_columns(match, parsed)) described_.insert(column);
      found = true;
    } catch (const InputError& error) {
      if (first_fault.empty()) first_fault = source.where(*record) + ": " + error.what();
    }
  }
  source.records = [ahead = std::move(seen), rest = std::move(source.records)]() mutable {
    if (ahead.empty()) return rest();
    std::optional<Record> record = std::move(ahead.front());
    ahead.pop_front();
    return record;
  };
}

Source Corpus::open_file(size_t index) const {
  const auto& [path, part] = files_[index];
  return open_source(path, columns_[part], options_.split, options_.keeps_prompts);
}

int64_t Corpus::records_to_take(size_t part) const {
  const DataSource& source = sources_[part];
  if (!source.first) return INT64_MAX;
  if (!source.is_percentage) return std::llround(std::ceil(*source.first));
  double all = 0;
  for (size_t i = 0; i < files_.size(); ++i) {
    if (files_[i].second != part) continue;
    if (!is_regular_file(files_[i].first))
      refuse("{} can be read only once. Give `first` as a number of records.", source.place);
    for (const Source file = open_file(i); file.records && file.records();) ++all;
  }
  return std::max<int64_t>(std::llround(all * std::min(*source.first, 100.0) / 100), 1);
}

void Corpus::mark_end(int64_t position) {
  parts_[part_].end = position;
  for (DataPart& later : std::span(parts_).subspan(part_ + 1)) later.begin = later.end = position;
}

std::optional<Source> Corpus::next_source() {
  if (first_) return std::exchange(first_, std::nullopt);
  while (opened_ < files_.size()) {
    const size_t index = opened_++, part = files_[index].second;
    if (std::exchange(part_, part) != part) records_left_ = records_to_take(part);
    if (records_left_ == 0) continue;
    Source source = open_file(index);
    if (sources_[part].first && (source.text || source.shard))
      refuse("`first` counts records, and {} has none. Leave it out.", source.path.string());
    if (source.records) source.records = counted_down(std::move(source.records), records_left_);
    if (!source.empty()) return source;
    report_.count_loss(report_.empty_files, source.path, "the file is empty. Skipped.");
  }
  progress_.reset();
  return {};
}

Json Corpus::fields_of(const Record& record, Example& example) {
  Json parsed = record.parse();
  if (options_.keeps_prompts && parsed.is_object())
    example.prompt.fields = record.json.empty() ? to_json_line(parsed) : record.json;
  const Columns::Match match = columns_[part_].match(parsed);
  columns_[part_].require_no_media(parsed, match);
  if (!options_.kind && match.shape->kind != report_.kind) {
    refuse("the record has the shape of {}, and those before it call for --objective {}.",
           match.shape->name, default_objective(report_.kind));
  }
  for (const std::string& column : unused_columns(match, parsed)) {
    if (!described_.contains(column) && !parsed[column].is_null())
      name_unused("the column " + to_json_line(column.substr(0, kMaxNameBytes)));
  }
  return take_fields(std::move(parsed), match);
}

void Corpus::name_unused(const std::string& what) {
  const std::lock_guard lock(naming_);
  report_.unused.insert(report_.unused.size() < kMaxNamed ? what : "yet more");
}

void Corpus::read_records(Source& source, const Encode& encode,
                          const std::function<void(Example&)>& take) {
  for (;;) {
    const std::vector<Record> batch = next_batch(source.records, kBytesPerThread * thread_count());
    if (batch.empty()) return;

    std::vector<Example> examples(batch.size());
    std::vector<std::string> faults(batch.size()), reasons_to_leave(batch.size());
    parallel_for(std::ssize(batch), 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        examples[i].where = source.where(batch[i]);
        if (options_.keeps_prompts) examples[i].prompt.where = examples[i].where;
        try {
          encode(fields_of(batch[i], examples[i]), examples[i]);
        } catch (const SetupError&) {
          throw;
        } catch (const LeftOut& reason) {
          reasons_to_leave[i] = reason.what();
        } catch (const InputError& error) {
          (options_.needs_replies ? faults[i] : examples[i].prompt.fault) = error.what();
        }
      }
    });
    for (size_t i = 0; i < batch.size(); ++i) {
      Example& example = examples[i];
      if (!reasons_to_leave[i].empty()) {
        report_.count_loss(report_.left_out, example.where, reasons_to_leave[i] + " Left out.");
      } else if (faults[i].empty()) {
        for (const Sequence& sequence : example.sequences) {
          check_ids(sequence.ids, options_.vocab_size, example.where);
        }
        take(example);
      } else if (options_.skip_bad) {
        report_.count_loss(report_.bad, example.where, faults[i] + " Skipped.");
      } else {
        refuse("{}: {} Fix it, or pass --skip-bad.", example.where, faults[i]);
      }
    }
    show_progress(source);
  }
}

const Tokenizer& Corpus::tokenizer() {
  if (!tokenizer_) tokenizer_ = Tokenizer::load(options_.model_folder);
  return *tokenizer_;
}

int32_t Corpus::end_token() {
  const std::optional<int32_t> id = tokenizer().eos() ? tokenizer().eos() : options_.end_token;
  if (!id) {
    refuse(
        "{} names no end token, and this data needs one. Set eos_token in tokenizer_config.json.",
        options_.model_folder.string());
  }
  check_ids({&*id, 1}, options_.vocab_size, "the end token of " + options_.model_folder.string());
  return *id;
}

void Corpus::check_ids(std::span<const int32_t> ids, int64_t vocab_size, std::string_view where,
                       int64_t first) {
  const auto bad = std::ranges::find_if(ids, [&](uint32_t id) { return id >= vocab_size; });
  if (bad == ids.end()) return;
  refuse(
      "{}: token {} has the id {}, past the model's vocabulary of {}. Use the tokenizer that "
      "belongs to this model.",
      where, first + (bad - ids.begin()) + 1, static_cast<uint32_t>(*bad), vocab_size);
}

void Corpus::show_progress(const Source& source) {
  if (since_start_.seconds() < 1) return;
  if (!progress_) progress_.emplace();
  progress_->update(fmt::format("Reading {}: {} tokens", source.path.string(),
                                format_count(static_cast<double>(report_.tokens))));
}

}  // namespace weft
