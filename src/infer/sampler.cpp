#include "infer/sampler.h"

namespace weft::infer {
namespace {

constexpr int64_t kEditsAtOnce = 1 << 16;

template <class Record>
Tensor room_for(const Rows& memory, int64_t count) {
  return memory.fixed(DType::kI32, count, sizeof(Record) / sizeof(int32_t));
}

// A contiguous [rows, cols] at the start of `room`.
Tensor start_of(const Tensor& room, int64_t rows, int64_t cols) {
  return room.flat().slice_cols(0, rows * cols).reshape(rows, cols);
}

}  // namespace

Sampler::Sampler(const Rows& memory, int64_t rows, int64_t vocab, int64_t width)
    : backend_(*memory.backend),
      vocab_(vocab),
      logits_(memory.fixed(DType::kF32, rows, width)),
      edited_(memory.fixed(DType::kF32, rows, width)),
      edits_(room_for<ops::LogitEdit>(memory, std::min(kEditsAtOnce, rows * vocab))),
      masked_(memory.fixed(DType::kI32, 1, rows)),
      masks_(memory.fixed(DType::kI32, rows, ops::mask_words(vocab))),
      draws_(room_for<ops::Draw>(memory, rows)),
      tokens_(memory.fixed(DType::kI32, 1, rows)),
      temperatures_(memory.fixed(DType::kF32, 1, rows)),
      logprobs_(memory.fixed(DType::kF32, rows, 1 + Scoring::kMostAlternatives)),
      likeliest_(memory.fixed(DType::kI32, rows, Scoring::kMostAlternatives)) {}

template <class Value>
Tensor Sampler::upload(std::span<const Value> values, const Tensor& room, int64_t rows) {
  Tensor filled = start_of(room, rows, values.size_bytes() / size_of(room.dtype) / rows);
  backend_.upload(Tensor::borrow(values.data(), room.dtype, rows, filled.cols), filled);
  return filled;
}

std::vector<Token> Sampler::sample(std::span<const Row> rows) {
  const int64_t count = std::ssize(rows);
  const bool scores = std::ranges::any_of(
      rows, [](const Row& row) { return row.sequence->request.scoring.has_value(); });
  const Tensor logits = logits_.slice_rows(0, count), ids = tokens_.slice_cols(0, count);
  const Edits edits = edits_for(rows);
  Tensor edited = logits;
  if (scores && !edits.empty()) {
    edited = edited_.slice_rows(0, count);
    backend_.run(ops::Copy{logits, edited});
  }
  apply(edits, edited);
  draw(rows, edited, ids);

  std::vector<Token> tokens(count);
  if (scores) score(rows, logits, ids, tokens);
  const Tensor drawn = backend_.to_host(ids);
  for (int64_t r = 0; r < count; ++r) {
    tokens[r].id = drawn.data<int32_t>()[r];
    tokens[r].is_prompt = !rows[r].is_drawn();
  }
  return tokens;
}

Sampler::Edits Sampler::edits_for(std::span<const Row> rows) const {
  const int64_t words = ops::mask_words(vocab_);
  Edits all;
  for (int32_t r = 0; r < std::ssize(rows); ++r) {
    if (!rows[r].is_drawn()) continue;
    const Sequence& sequence = *rows[r].sequence;
    for (const ops::LogitEdit& edit : sequence.penalties.edits())
      all.edits.emplace_back(edit).row = r;
    if (!sequence.request.constraint) continue;
    all.masks.resize(all.masks.size() + words);
    if (sequence.request.constraint->allow(std::span(all.masks).last(words))) {
      all.masked.push_back(r);
    } else {
      all.masks.resize(all.masks.size() - words);
    }
  }
  return all;
}

void Sampler::apply(const Edits& edits, const Tensor& logits) {
  for (std::span rest = edits.edits; !rest.empty();) {
    const int64_t count = std::min(std::ssize(rest), edits_.rows);
    backend_.run(ops::EditLogits{vocab_, logits, upload(rest.first(count), edits_, count)});
    rest = rest.subspan(count);
  }
  if (edits.masked.empty()) return;
  backend_.run(
      ops::EditLogits{.vocab = vocab_,
                      .logits = logits,
                      .masked = upload(std::span(edits.masked), masked_, 1),
                      .masks = upload(std::span(edits.masks), masks_, std::ssize(edits.masked))});
}

void Sampler::draw(std::span<const Row> rows, const Tensor& logits, const Tensor& tokens) {
  std::vector<ops::Draw> draws;
  draws.reserve(rows.size());
  for (const Row& row : rows) {
    const Sampling& s = row.sequence->request.sampling;
    // A lower temperature would overflow fp32, and picks the same tokens as greedy decoding.
    const float temperature = s.temperature < Sampling::kLeastTemperature ? 0 : s.temperature;
    draws.push_back({s.key.with(row.position - 1), temperature, s.top_k, s.top_p, s.min_p,
                     row.is_drawn() ? -1 : row.sequence->tokens[row.position]});
  }
  backend_.run(ops::Sample{vocab_, logits, upload<ops::Draw>(draws, draws_, logits.rows), tokens});
}

void Sampler::score(std::span<const Row> rows, const Tensor& logits, const Tensor& ids,
                    std::vector<Token>& tokens) {
  std::vector<float> temperatures(rows.size());
  int64_t most = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    const std::optional<Scoring>& scoring = rows[r].sequence->request.scoring;
    if (!scoring) continue;
    temperatures[r] = scoring->temperature;
    tokens[r].alternatives.resize(std::min<int64_t>(scoring->alternatives, vocab_));
    most = std::max(most, std::ssize(tokens[r].alternatives));
  }
  const ops::LogProbabilities op{vocab_,
                                 logits,
                                 upload<float>(temperatures, temperatures_, 1),
                                 ids,
                                 start_of(logprobs_, logits.rows, 1 + most),
                                 most > 0 ? start_of(likeliest_, logits.rows, most) : Tensor()};
  backend_.run(op);
  const Tensor values = backend_.to_host(op.values);
  const Tensor likeliest = most > 0 ? backend_.to_host(op.likeliest) : Tensor();
  for (int64_t r = 0; r < logits.rows; ++r) {
    tokens[r].logprob = values.row<float>(r)[0];
    for (size_t i = 0; i < tokens[r].alternatives.size(); ++i)
      tokens[r].alternatives[i] = {likeliest.row<int32_t>(r)[i], values.row<float>(r)[1 + i]};
  }
}

}  // namespace weft::infer
