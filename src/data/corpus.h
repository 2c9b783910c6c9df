#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <span>

#include "core/error.h"
#include "core/log.h"
#include "data/options.h"
#include "data/report.h"
#include "data/source.h"
#include "text/tokenizer.h"

namespace weft {

// Bad input that shows up while a record is encoded, but isn't that record's fault.
class SetupError : public InputError {
 public:
  using InputError::InputError;
};

// Thrown for a valid record that is marked as not to be learned.
class LeftOut : public InputError {
 public:
  using InputError::InputError;
};

// One pass over all the data files, and what it finds. The first records determine its kind.
class Corpus {
 public:
  explicit Corpus(const DataOptions& options);

  const DataOptions& options() const { return options_; }
  DataReport& report() { return report_; }
  int64_t files() const { return std::ssize(files_); }
  std::string name() const;  // "a.txt", or "a.txt and 3 more files".

  std::optional<Source> next_source();
  // Says where the last of those ended, in whatever the reader counts. parts() then has the stretch
  // of each DataSource.
  void mark_end(int64_t position);
  const std::vector<DataPart>& parts() const { return parts_; }

  // Turns the fields of each record into an example, on all cores, and hands those to `take` in
  // file order. A record that `encode` refuses stops the pass, or is counted under --skip-bad. But
  // where only prompts are read, it too goes to `take`, with its prompt's fault.
  using Encode = std::function<void(const Json& fields, Example& example)>;
  void read_records(Source& source, const Encode& encode,
                    const std::function<void(Example&)>& take);

  // Adds to the report's list of what isn't used. Any thread may call it.
  void name_unused(const std::string& what);

  // Loaded at the first call, since token shards need none.
  const Tokenizer& tokenizer();
  int32_t end_token();

  // Refuses an id past the vocabulary. `first` is the position of ids[0] in `where`.
  static void check_ids(std::span<const int32_t> ids, int64_t vocab_size, std::string_view where,
                        int64_t first = 0);

  void show_progress(const Source& source);

 private:
  void find_shape(Source& source);
  Source open_file(size_t index) const;
  int64_t records_to_take(size_t part) const;
  Json fields_of(const Record& record, Example& example);

  const DataOptions& options_;
  std::vector<DataSource> sources_;
  std::vector<std::pair<Path, size_t>> files_;  // Each with its place in `sources_`.
  std::vector<Columns> columns_;                // For each of those, as are `parts_`.
  std::vector<DataPart> parts_;
  size_t part_ = SIZE_MAX;    // The one that is being read,
  int64_t records_left_ = 0;  // and how many more it may give.
  std::optional<Source> first_;
  size_t opened_ = 0;
  std::optional<Tokenizer> tokenizer_;
  DataReport report_;
  std::set<std::string> described_;  // The unused columns that the report's shape names.
  std::mutex naming_;
  std::optional<ProgressLine> progress_;
  Stopwatch since_start_;
};

}  // namespace weft
