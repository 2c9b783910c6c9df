#include "pretrained/new_tokens.h"

#include <algorithm>
#include <set>

#include "core/random.h"
#include "text/utf8.h"

namespace weft {
namespace {

constexpr int64_t kSampledRows = 4096;
// Tokens that training never met got the same gradients, and end up with nearly the same row. In
// SmolLM2-135M, <|im_end|> is 1.4% of its length from such a twin, and in the Instruct model 14%.
constexpr float kTwinDistance = 0.03F;
constexpr float kZeroLength = 0.001F;  // Of a typical row's. Some models start spare rows at zero.
constexpr float kMeanDistance = 0.1F;  // Of a typical row's. Transformers starts new rows there.

// Of a new row's direction, so that tokens with the same pieces, or with none, differ.
constexpr float kRandomShare = 0.3F;

using Row = std::span<const float>;

Row row_of(const Tensor& rows, int64_t index) {
  return {rows.row<float>(index), static_cast<size_t>(rows.cols)};
}

// Exact up to `limit`, and otherwise just something larger.
float distance(Row a, Row b, float limit = HUGE_VALF) {
  float squares = 0;
  for (size_t i = 0; i < a.size() && squares <= limit * limit; ++i)
    squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares);
}

Tensor sample_rows(const RegionSource& weights, const Weight& table) {
  std::vector<int32_t> ids;
  for (int64_t id = 0; id < table.rows; id += ceil_div(table.rows, kSampledRows))
    ids.push_back(static_cast<int32_t>(id));
  return read_rows(weights, table, ids);
}

Tensor mean_of(const Tensor& rows) {
  std::vector<float> mean(rows.cols);
  for (int64_t r = 0; r < rows.rows; ++r) {
    for (int64_t c = 0; c < rows.cols; ++c) mean[c] += rows.row<float>(r)[c] / rows.rows;
  }
  return converted(Tensor::borrow(mean), DType::kF32);
}

float mean_distance(const Tensor& rows, const Tensor& from) {
  float mean = 0;
  for (int64_t r = 0; r < rows.rows; ++r)
    mean += distance(row_of(rows, r), row_of(from, 0)) / static_cast<float>(rows.rows);
  return mean;
}

// The rows of an embedding or a head that stand for added tokens, or for no token.
class SpareRows {
 public:
  SpareRows(const RegionSource& weights, const Weight& table, std::span<const int32_t> ids)
      : rows_(read_rows(weights, table, ids)), zeros_(table.cols) {
    const Tensor sample = sample_rows(weights, table);
    mean_ = mean_of(sample);
    typical_ = mean_distance(sample, mean_);
  }

  bool is_untrained(int64_t index) const {
    const Row own = row_of(rows_, index);
    const float length = distance(own, zeros_), near = kTwinDistance * length;
    for (int64_t other = 0; other < rows_.rows; ++other) {
      if (other != index && distance(own, row_of(rows_, other), near) <= near) return true;
    }
    return length <= kZeroLength * typical_;
  }
  bool is_at_mean(int64_t index) const {
    return distance(row_of(rows_, index), row_of(mean_, 0)) <= kMeanDistance * typical_;
  }

 private:
  Tensor rows_, mean_;
  std::vector<float> zeros_;
  float typical_ = 0;  // A row's mean distance from the mean row.
};

void add_untrained(const ModelFiles& model, const Dataset& data, std::set<int32_t>& all,
                   std::set<int32_t>& blank) {
  const ModelConfig& config = model.config;
  const Tokenizer tokenizer = Tokenizer::load(model.tokenizer_folder);
  const auto is_own_end = [&](int32_t id) {
    return id == tokenizer.eos() || std::ranges::count(config.end_tokens, id) > 0;
  };
  // A model that doesn't stop where the template ends a turn has not learned that template.
  const bool is_new_template = !std::ranges::all_of(data.chat_form().turn_ends, is_own_end);

  std::vector<int32_t> spare;
  for (int32_t id = 0; id < config.vocab; ++id) {
    if (tokenizer.is_added(id) || tokenizer.token(id).empty()) spare.push_back(id);
  }
  const RegionSource weights = model.read_weights();
  const SpareRows embedding(weights, config.embedding(), spare),
      head(weights, config.head(), spare);
  for (int64_t i = 0; i < std::ssize(spare); ++i) {
    const int32_t id = spare[i];
    const TokenUse use = data.use_of(id);
    const std::vector<int32_t>& adapted = model.stored_lora.embedding_tokens;
    if (use == TokenUse::kNone || std::ranges::count(adapted, id) > 0) continue;
    // A token that is only ever read, as a turn's header is, needs no row in the head. And a model
    // that knows its template may have learned to read such a token's row as it is.
    const bool cannot_say =
        use == TokenUse::kLearned && (head.is_untrained(i) || head.is_at_mean(i));
    const bool has_no_row = embedding.is_untrained(i);
    const bool is_marker = is_new_template && !is_own_end(id) && id != tokenizer.bos();
    if (cannot_say || has_no_row || is_marker) all.insert(id);
    if (cannot_say || (has_no_row && is_marker)) blank.insert(id);
  }
}

// The ordinary tokens that spell a token. Its text is cut in two, or it would be that token again.
std::vector<int32_t> pieces_of(int32_t id, const Tokenizer& tokenizer,
                               std::span<const int32_t> blank) {
  const std::string text = tokenizer.decode({&id, 1});
  if (text.empty()) return {};
  const size_t cut = utf8::next(text, 0);
  std::vector<int32_t> pieces = tokenizer.encode(text.substr(0, cut));
  std::ranges::copy(tokenizer.encode(text.substr(cut)), std::back_inserter(pieces));
  std::erase_if(pieces, [&](int32_t piece) {
    return tokenizer.is_added(piece) || std::ranges::binary_search(blank, piece);
  });
  return pieces;
}

// fp32 [1, cols]. `pieces` are rows too.
Tensor row_like(const Tensor& pieces, const Tensor& mean, RandomKey key) {
  Tensor row = mean_of(pieces);
  const std::span values(row.data<float>(), row.cols);
  const Row centre = row_of(mean, 0);
  const float length = mean_distance(pieces, mean);
  const float noise = kRandomShare * length / std::sqrt(static_cast<float>(row.cols));
  for (int64_t c = 0; c < row.cols; ++c) values[c] += noise * key.normal(c);
  const float scale = length > 0 ? length / distance(values, centre) : 0;
  for (int64_t c = 0; c < row.cols; ++c) values[c] = centre[c] + scale * (values[c] - centre[c]);
  return row;
}

}  // namespace

Tensor read_rows(const RegionSource& weights, const Weight& table, std::span<const int32_t> ids) {
  Tensor rows = Tensor::on_host(DType::kF32, std::ssize(ids), table.cols);
  for (int64_t i = 0; i < rows.rows; ++i) {
    convert_on_host(weights.read({table.name, ids[i], 0, 1, table.cols}, DType::kF32),
                    rows.slice_rows(i, 1));
  }
  return rows;
}

Tensor mean_row(const RegionSource& weights, const Weight& table) {
  return mean_of(sample_rows(weights, table));
}

NewTokens find_new_tokens(const ModelFiles& model, const Dataset& data) {
  std::set<int32_t> all(model.added_tokens.begin(), model.added_tokens.end());
  std::set<int32_t> blank(all.lower_bound(model.first_new_token), all.end());
  if (data.kind() != DataKind::kStream) add_untrained(model, data, all, blank);
  return {{all.begin(), all.end()}, {blank.begin(), blank.end()}};
}

void start_blank_rows(RegionSource& weights, const Weight& table, const Tokenizer& tokenizer,
                      std::span<const int32_t> blank) {
  const auto stored = std::make_shared<const RegionSource>(weights);
  const Tensor sample = sample_rows(weights, table), mean = mean_of(sample);
  const DType dtype = weights.dtype_of(table.name);
  weights.remove(table.name);
  int64_t next = 0;
  const auto keep_up_to = [&](int64_t end) {
    const Region kept{table.name, next, 0, end - next, table.cols};
    if (kept.rows > 0)
      weights.add(kept, [stored, kept, dtype] { return stored->read(kept, dtype); });
    next = end + 1;
  };
  for (const int32_t id : blank) {
    keep_up_to(id);
    const std::vector<int32_t> pieces = pieces_of(id, tokenizer, blank);
    Tensor row = row_like(pieces.empty() ? sample : read_rows(*stored, table, pieces), mean,
                          RandomKey().with(table.name).with(id));
    weights.add({table.name, id, 0, 1, table.cols}, [row] { return row; });
  }
  keep_up_to(table.rows);
}

}  // namespace weft
