#include "data/packed_rows.h"

#include <algorithm>

#include "core/error.h"
#include "data/packer.h"
#include "data/sampler.h"
#include "formats/checksum.h"

namespace weft {
namespace {

constexpr int64_t kWindow = 1 << 14;  // The entries that are packed together.

Sampler order_of(const DataPart& part, const DataOptions& options) {
  return {std::max<int64_t>(part.size(), 1), RandomKey{options.seed}.with("examples").state,
          options.shuffle};
}

class PackedRows : public Dataset {
 public:
  PackedRows(std::shared_ptr<const ExampleStore> store, const DataPart& part, int64_t row_length,
             const DataOptions& options, const std::function<bool(uint64_t)>& wanted)
      : store_(std::move(store)), row_length_(row_length) {
    const Sampler order = order_of(part, options);
    const RowPacking in_rows = options.shuffle ? RowPacking::kTight : RowPacking::kInOrder;
    Spool<int64_t> members, starts;
    Checksum sum;
    sum.add(static_cast<int64_t>(store_->fingerprint));
    starts.append(0);

    std::vector<int64_t> window, lengths;
    for (int64_t next = 0; next < part.size(); window.clear(), lengths.clear()) {
      while (next < part.size() && std::ssize(window) < kWindow) {
        const int64_t index = part.begin + order.row_at(next++);
        if (wanted && !wanted(store_->entries[index].record)) continue;
        window.push_back(index);
        lengths.push_back(store_->entries[index].size);
      }
      for (const auto& row : pack(lengths, row_length * store_->sides(),
                                  options.no_pack ? RowPacking::kNone : in_rows)) {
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

  DataKind kind() const override { return store_->kind; }
  int64_t rows() const override { return starts_.size - 1; }
  int64_t examples() const override { return members_.size; }
  int64_t row_length() const override { return row_length_; }
  int64_t row_tokens() const override { return row_tokens_; }
  uint64_t fingerprint() const override { return fingerprint_; }
  ChatForm chat_form() const override { return store_->chat_form; }
  TokenUse use_of(int32_t id) const override {
    return id < std::ssize(store_->uses) ? store_->uses[id] : TokenUse::kNone;
  }

  void append_row(int64_t row, Batch& batch) const override {
    if (row < 0 || row >= rows()) fail("row {} is not among the {} rows", row, rows());
    for (int64_t member = starts_[row]; member < starts_[row + 1]; ++member)
      store_->append_entry(members_[member], batch);
  }

 private:
  std::shared_ptr<const ExampleStore> store_;
  Spooled<int64_t> members_;  // Entries, row after row.
  Spooled<int64_t> starts_;   // Row i has members_[starts_[i], starts_[i + 1]).
  int64_t row_length_, row_tokens_ = 0;
  uint64_t fingerprint_;
};

}  // namespace

std::unique_ptr<Dataset> pack_into_rows(std::shared_ptr<const ExampleStore> store,
                                        const DataPart& part, int64_t row_length,
                                        const DataOptions& options,
                                        const std::function<bool(uint64_t)>& wanted) {
  return std::make_unique<PackedRows>(std::move(store), part, row_length, options, wanted);
}

RecordSet last_records(const ExampleStore& store, const DataPart& part, int64_t entries,
                       const DataOptions& options) {
  std::vector<uint64_t> all(part.size());
  for (int64_t i = 0; i < part.size(); ++i) all[i] = store.entries[part.begin + i].record;
  std::ranges::sort(all);
  const Sampler order = order_of(part, options);
  RecordSet last;
  for (int64_t place = part.size() - 1; place >= 0 && entries > 0; --place) {
    const uint64_t record = store.entries[part.begin + order.row_at(place)].record;
    if (last.insert(record).second) entries -= std::ssize(std::ranges::equal_range(all, record));
  }
  return last;
}

}  // namespace weft
