// Cases of the operations in attention and in recurrent layers.

#include <fmt/core.h>

#include <array>
#include <map>
#include <numeric>

#include "backends/case.h"

namespace weft::test {
namespace {

void add_rope(DType dtype, Cases& cases) {
  struct Head {
    int64_t dim, rotated = dim, first = 0;
    bool adjacent = false;
  };
  for (const bool normed : {false, true}) {
    for (const auto& [dim, rotated, first, adjacent] : {Head{2},
                                                        {6},
                                                        {64},
                                                        {80},
                                                        {128},
                                                        {250},
                                                        {256},
                                                        {528},
                                                        {16, 4},
                                                        {64, 16},
                                                        {256, 64},
                                                        {32, 32, 0, true},
                                                        {192, 64, 128, true},
                                                        {11, 4, 3}}) {
      Case& c =
          cases.emplace_back(fmt::format("{} of {} from {}{}{}", rotated, dim, first,
                                         adjacent ? " adjacent" : "", normed ? " normed" : ""),
                             dtype);
      const float offset = dim == 64 || dim == 6 ? 1 : 0;
      const int64_t tokens = dim == 128 ? 1501 : 37;  // Then a GPU's blocks take several turns.
      const ops::Heads heads{.query_heads = 4, .kv_heads = 2, .dim = dim};
      c.terms = 4 * tokens;
      const Tensor in = c.random(tokens, 8 * dim).slice_cols(0, 6 * dim);
      const auto weight = [&](DType type) { return normed ? c.random(type, 1, dim) : Tensor(); };
      const ops::Rope rope{heads,
                           0.1F,
                           in,
                           c.output(tokens, 6 * dim),
                           c.random_integers(tokens, 0, 19),
                           c.random(kF32, 20, rotated),
                           weight(dtype),
                           weight(dtype),
                           offset,
                           first,
                           adjacent};
      ops::Rope in_place = rope;
      in_place.in = in_place.out = c.random(tokens, 8 * dim).slice_cols(0, 6 * dim);
      const Tensor grad_out = c.random(tokens, 6 * dim);
      const ops::RopeBackward backward{
          heads,          0.1F,          c.output(tokens, 8 * dim).slice_cols(0, 6 * dim),
          rope.positions, rope.angles,   normed ? in : Tensor(),
          rope.q_weight,  rope.k_weight, weight(kF32),
          weight(kF32),   offset,        first,
          adjacent};
      ops::RopeBackward frozen = backward;
      frozen.grad = c.random(tokens, 6 * dim);
      frozen.grad_q_weight = frozen.grad_k_weight = {};
      c.ops = {rope, in_place, ops::Copy{grad_out, backward.grad}, backward, frozen};
      c.results = {{rope.out, grad_out}};
      c.gradients = {{in, backward.grad}};
      if (normed) c.gradients.push_back({rope.q_weight, backward.grad_q_weight});
      if (normed) c.gradients.push_back({rope.k_weight, backward.grad_k_weight});
    }
  }
}

struct Qkv {
  Qkv(const Tensor& all, const ops::Heads& heads)
      : q(all.slice_cols(0, heads.query_width())),
        k(all.slice_cols(q.cols, heads.kv_width())),
        v(all.slice_cols(q.cols + k.cols, heads.value_width())) {}
  Tensor q, k, v;
};

Case& add_case_for(const ops::Heads& heads, DType dtype, Cases& cases) {
  return cases.emplace_back(fmt::format("#{}: {}/{} heads of {} and {}, window {}, cap {}",
                                        cases.size(), heads.query_heads, heads.kv_heads, heads.dim,
                                        heads.v_dim(), heads.window, heads.cap),
                            dtype);
}

void add_attention(DType dtype, Cases& cases) {
  struct Batch {
    ops::Heads heads;
    std::vector<int32_t> lengths;
    bool normed = false;  // After their norm, q and k have another stride than their gradients.
    bool has_sinks = false;
  };
  const Batch shapes[] = {
      {{1, 1, 2, 0, 0.7F}, {3}},
      {{3, 1, 6, 4, 0.4F}, {5, 1, 11}},
      {{2, 2, 64, 0, 0.125F}, {128, 128}},
      {{4, 2, 64, 0, 0.125F}, {1, 300, 70, 33, 2}},
      {{4, 1, 128, 50, 0.09F}, {131, 131}},
      {{2, 1, 16, 70, 0.25F}, {280, 9}},
      {{4, 2, 128, 0, 0.09F}, {70, 150, 44}, true},
      {{2, 2, 64, 0, 0.125F}, {70, 150, 44}, true},
      {{4, 2, 128, 0, 0.09F}, {64, 64, 64}, true},
      {{4, 2, 24, 0, 0.2F}, {30, 41}, true},
      {{2, 2, 260, 0, 0.06F}, {40, 7}},
      {{2, 1, 5, 0, 0.9F, 1.5F}, {7, 3}},
      {{2, 2, 5, 4, 0.5F, 0, 3}, {9, 2}},
      {{4, 2, 3, 5, 0.6F, 2, 7}, {1, 12}, false, true},
      {{8, 1, 64, 20, 0.125F}, {64, 64}, false, true},
      {{4, 2, 64, 0, 0.125F}, {1, 90, 33}, true, true},
      {{2, 1, 256, 40, 0.0625F, 2}, {70, 31}},
      {{2, 2, 192, 0, 0.07F, 0, 128}, {66, 17}},
      {{2, 2, 192, 0, 0.07F, 0, 128}, {64}},
      {{2, 1, 512, 0, 0.04F}, {5, 67}, true},
      {{2, 2, 96, 0, 0.1F}, {64}},
      {{1, 1, 16, 500, 0.25F}, {600}}};  // Queries 512 to 524 see none of the CPU's second tile.
  for (const auto& [heads, lengths, normed, has_sinks] : shapes) {
    Case& c = add_case_for(heads, dtype, cases);
    const ops::Sequences sequences = c.sequences(lengths);
    const int64_t tokens = sequences.host.back();
    const int64_t width = heads.query_width() + heads.cache_width();
    c.terms = std::max(heads.dim, sequences.longest());
    c.roundings =
        3;  // The probabilities, the output that the backward reads, the scores' gradient.
    Qkv in(c.random(tokens, width), heads);
    if (normed) {
      const Tensor both = c.random(tokens, in.q.cols + in.k.cols);
      in.q = both.slice_cols(0, in.q.cols);
      in.k = both.slice_cols(in.q.cols, in.k.cols);
    }
    const Qkv grad(c.output(tokens, width), heads);
    const Tensor out = c.output(tokens, heads.out_width());
    const Tensor grad_out = c.random(tokens, out.cols);
    const Tensor lse = c.output(kF32, tokens, heads.query_heads);
    const Tensor sinks = has_sinks ? c.random(1, heads.query_heads, 2) : Tensor();
    const Tensor grad_sinks =
        has_sinks ? c.floats(std::vector<float>(heads.query_heads)) : Tensor();
    c.ops = {
        ops::Attention{heads, sequences, in.q, in.k, in.v, out, lse, sinks},
        ops::Attention{heads, sequences, in.q, in.k, in.v, c.output(tokens, out.cols), {}, sinks},
        ops::AttentionBackward{heads, sequences, in.q, in.k, in.v, out, lse, grad_out, grad.q,
                               grad.k, grad.v, sinks, grad_sinks}};
    if (tokens > 50) continue;
    c.results = {{out, grad_out}};
    c.gradients = {{in.q, grad.q}, {in.k, grad.k}, {in.v, grad.v}};
    if (has_sinks) c.gradients.push_back({sinks, grad_sinks});
  }
}

// Steps of generation over pages in a shuffled order. The rows of the cache that no query may see
// are NaN, and the table leaves out the pages that a window has passed.
class PagedSteps {
 public:
  struct Chunk {
    int32_t text, first, count;
  };

  PagedSteps(Case& c, const ops::Heads& heads)
      : case_(c), cache_(c.output(int64_t{kPages} * ops::kPageTokens, heads.cache_width())) {}

  // Gives `text` the first pages of another.
  void share(int32_t text, int32_t other, int32_t pages) {
    for (int32_t page = 0; page < pages; ++page) pages_[{text, page}] = page_of(other, page);
  }

  void run(const ops::Heads& heads, const std::vector<Chunk>& chunks, const Tensor& sinks = {}) {
    std::vector<int32_t> table(chunks.size()), lengths, positions;
    for (const auto& [text, first, count] : chunks) {
      const auto oldest = static_cast<int32_t>(ops::first_visible(first, heads.window));
      table[lengths.size()] = static_cast<int32_t>(table.size()) - oldest / ops::kPageTokens;
      for (int32_t page = oldest / ops::kPageTokens; page * ops::kPageTokens < first + count;
           ++page)
        table.push_back(page_of(text, page));
      lengths.push_back(count);
      for (int32_t i = 0; i < count; ++i) positions.push_back(first + i);
    }
    const int64_t tokens = std::ssize(positions);
    const Qkv in(case_.random(tokens, heads.query_width() + heads.cache_width()), heads);
    case_.ops.emplace_back(ops::PagedAttention{
        heads, case_.sequences(lengths), in.q, in.k, in.v, case_.integers(positions),
        case_.integers(table), cache_, case_.output(tokens, heads.out_width()), sinks, kContext});
  }

 private:
  static constexpr int32_t kPages = 127, kContext = 2000;

  // kPages is prime, so these steps reach every page once.
  int32_t page_of(int32_t text, int32_t page) {
    const auto [entry, is_new] = pages_.try_emplace({text, page}, taken_ * 61 % kPages);
    taken_ += is_new ? 1 : 0;
    ops::require(taken_ <= kPages, "the case has too few pages");
    return entry->second;
  }

  Case& case_;
  Tensor cache_;
  std::map<std::pair<int32_t, int32_t>, int32_t> pages_;
  int32_t taken_ = 0;
};

// Real heads, in a batch that a GPU divides unevenly. The scores are spread widely, so that a few
// keys stand out even in a long sequence.
void add_uneven_generation(Cases& cases) {
  for (const ops::Heads& heads : {ops::Heads{8, 2, 128, 0, 0.27F},
                                  {16, 2, 64, 128, 0.38F},
                                  {16, 1, 128, 0, 0.27F},
                                  {19, 1, 80, 0, 0.33F},
                                  {2, 1, 256, 1000, 0.19F, 20},
                                  {1, 1, 192, 0, 0.22F, 0, 128},
                                  {9, 1, 512, 0, 0.13F}}) {
    Case& c = add_case_for(heads, kBF16, cases);
    c.terms = 1200;
    c.roundings = 1;
    std::vector<PagedSteps::Chunk> mixed = {{0, 1135, 1}, {1, 1030, 1}, {2, 0, 1}};
    for (int32_t text = 3; text < 35; ++text) mixed.push_back({text, text % 18, 1});
    mixed.insert(mixed.end(), {{35, 150, 18}, {36, 5, 1}, {37, 0, 9}});

    // The earlier tokens are stored by heads that cost little: each token sees only itself.
    constexpr int32_t kSharedPages = 63;
    std::vector<PagedSteps::Chunk> earlier;
    for (const auto& [text, first, count] : mixed) {
      const int64_t oldest = ops::first_visible(text == 0 ? mixed[1].first : first, heads.window);
      const int32_t own =
          text == 1 ? kSharedPages * ops::kPageTokens : static_cast<int32_t>(oldest);
      if (own < first) earlier.push_back({text, own, first - own});
    }
    ops::Heads storing = heads;
    storing.query_heads = heads.kv_heads;
    storing.window = 1;
    PagedSteps steps(c, heads);
    steps.share(1, 0, kSharedPages);
    steps.run(storing, earlier);

    const Tensor sinks = heads.window > 0 ? c.random(1, heads.query_heads, 5) : Tensor();
    steps.run(heads, mixed, sinks);
    steps.run(heads, {{0, 1136, 1}}, sinks);
  }
}

void add_paged_attention(DType dtype, Cases& cases) {
  for (const ops::Heads& heads : {ops::Heads{3, 1, 6, 0, 0.4F},
                                  {4, 4, 64, 20, 0.125F},
                                  {12, 2, 128, 0, 0.09F},
                                  {2, 1, 260, 0, 0.06F},
                                  {4, 2, 5, 9, 0.5F, 1.5F, 7},
                                  {2, 2, 192, 0, 0.07F, 0, 128},
                                  {4, 1, 512, 40, 0.04F, 3}}) {
    Case& c = add_case_for(heads, dtype, cases);
    c.terms = 300;
    c.roundings = 1;
    const Tensor sinks = heads.window > 0 ? c.random(1, heads.query_heads, 2) : Tensor();
    PagedSteps steps(c, heads);
    steps.run(heads, {{0, 0, 1}, {1, 0, 170}}, sinks);
    steps.run(heads, {{1, 170, 128}, {0, 1, 2}}, sinks);
    steps.run(heads, {{0, 3, 1}, {1, 298, 1}}, sinks);
    steps.run(heads, {{1, 299, 1}}, sinks);
  }
  if (dtype == kBF16) add_uneven_generation(cases);
}

// Inputs whose q, k and v are slices of one matrix, in sequences that begin at `first_positions`,
// or at 0. From head to head, decays go from nearly none to below -50 in a token.
ops::Recurrence recurrence(Case& c, const ops::RecurrentHeads& heads,
                           const std::vector<int32_t>& lengths,
                           const std::vector<int32_t>& first_positions = {}) {
  std::vector<int32_t> positions;
  for (size_t s = 0; s < lengths.size(); ++s) {
    for (int32_t t = 0; t < lengths[s]; ++t)
      positions.push_back(t + (first_positions.empty() ? 0 : first_positions[s]));
  }
  const int64_t tokens = std::ssize(positions), keys = heads.key_width();
  constexpr std::array kRates = {0.004F, 0.2F, 60.0F, 2.0F};
  std::vector<float> log_decay, beta;
  for (int64_t i = 0; i < tokens * heads.value_heads; ++i) {
    const float draw = RandomKey{c.tensors.size()}.uniform(i);
    log_decay.push_back(-kRates[i % heads.value_heads % kRates.size()] * draw * draw);
    beta.push_back(RandomKey{c.tensors.size() + 1}.uniform(i));
  }
  const Tensor qkv = c.random(tokens, 2 * keys + heads.value_width());
  return {heads,
          c.sequences(lengths),
          c.integers(positions),
          qkv.slice_cols(0, keys),
          qkv.slice_cols(keys, keys),
          qkv.slice_cols(2 * keys, heads.value_width()),
          c.floats(log_decay).reshape(tokens, heads.value_heads),
          c.floats(beta).reshape(tokens, heads.value_heads)};
}

void add_linear_attention(DType dtype, Cases& cases) {
  struct Size {
    ops::RecurrentHeads heads;
    std::vector<int32_t> lengths;
  };
  const std::vector<Size> sizes = {{{1, 1, 1, 1, false}, {1}},
                                   {{2, 4, 5, 3, true}, {7, 1, 12}},
                                   {{1, 3, 18, 20, false}, {9, 2}},
                                   {{1, 2, 4, 17, true}, {256, 30}},
                                   {{1, 2, 6, 4, false}, {3, 520}},
                                   // Real heads. Chunks of 64 begin with a sequence, end with one,
                                   // hold several, or lie within one.
                                   {{2, 4, 128, 128, true}, {64, 1, 63, 65, 2, 1, 5, 200, 47, 1}},
                                   {{1, 1, 128, 128, true}, {1}},
                                   {{1, 3, 128, 128, true}, {127, 1}},
                                   {{1, 9, 128, 64, false}, {63, 3, 2, 131}},
                                   {{2, 2, 128, 80, false}, {65, 130}},
                                   {{1, 2, 128, 128, false}, {1, 140}}};
  for (const auto& [heads, lengths] : sizes) {
    if (dtype == kF32 && heads.state_size() > 40000) continue;  // `reference` is slow on these.
    Case& c = cases.emplace_back(
        fmt::format("{} and {} heads of {}x{}{}", heads.key_heads, heads.value_heads, heads.key_dim,
                    heads.value_dim, heads.delta_rule ? " with the delta rule" : ""),
        dtype);
    c.terms = (heads.key_dim + heads.value_dim) * std::ranges::max(lengths);
    // Tensor cores round up to nine operands on the way to a result, which add like a random walk.
    if (dtype == kBF16 && heads.key_dim == 128) c.roundings = 3;
    const auto forward = [&c](const ops::Recurrence& in) {
      const int64_t size = ops::LinearAttention::workspace_size(in.heads, in.v.rows);
      return ops::LinearAttention{in, c.output(in.v.rows, in.v.cols), c.output(kF32, 1, size)};
    };
    const ops::Recurrence in = recurrence(c, heads, lengths);
    const int64_t tokens = in.q.rows, keys = in.q.cols;
    const Tensor grads = c.output(tokens, 2 * keys + in.v.cols);
    const ops::LinearAttention training = forward(in);
    const ops::LinearAttentionBackward backward{
        in,
        c.random(tokens, in.v.cols),
        grads.slice_cols(0, keys),
        grads.slice_cols(keys, keys),
        grads.slice_cols(2 * keys, in.v.cols),
        c.output(kF32, tokens, heads.value_heads),
        c.output(kF32, tokens, heads.value_heads),
        c.output(kF32, 1, ops::LinearAttentionBackward::workspace_size(heads, tokens))};
    c.ops = {training, backward};
    c.results = {{training.out, backward.grad_out}};
    c.gradients = {{in.q, backward.grad_q},
                   {in.k, backward.grad_k},
                   {in.v, backward.grad_v},
                   {in.log_decay, backward.grad_log_decay},
                   {in.beta, backward.grad_beta}};

    // A prompt in two pieces, and then a token for its slot, for an empty one and for a third.
    const Tensor states = c.random(kF32, 4, heads.state_size(), 0.1F);
    const auto generate = [&](const ops::Recurrence& piece, const std::vector<int32_t>& slots) {
      ops::LinearAttention op = forward(piece);
      op.slots = c.integers(slots);
      op.states = states;
      c.ops.emplace_back(op);
    };
    generate(recurrence(c, heads, {9}), std::vector(9, 2));
    generate(recurrence(c, heads, {67}, {9}), std::vector(67, 2));
    generate(recurrence(c, heads, {1, 1, 1}, {76, 0, 5}), {2, 0, 3});
    // A server's step: a token for one slot, and chunks of two prompts.
    std::vector<int32_t> slots(1 + 5 + 3, 1);
    slots[0] = 2;
    std::fill_n(&slots[1], 5, 3);
    generate(recurrence(c, heads, {1, 5, 3}, {77, 6, 0}), slots);
  }
}

void add_convolve(DType dtype, Cases& cases) {
  std::vector<int32_t> places;  // Sequences end on both sides of where the kernel's runs do.
  for (const int32_t length : {6, 1, 10, 14, 2, 20, 80}) {
    for (int32_t i = 0; i < length; ++i) places.push_back(i);
  }
  for (const auto& [channels, taps] : {Shape{1, 1}, {13, 3}, {16, 2}, {24, 3}, {520, 4}}) {
    for (const bool silu : {false, true}) {
      Case& c = cases.emplace_back(
          fmt::format("{} channels, {} taps, silu {}", channels, taps, silu), dtype);
      const Tensor positions = c.integers(places);
      const int64_t tokens = c.terms = positions.cols;
      c.roundings = silu ? 1 : 0;
      const ops::Convolve forward{silu,
                                  c.random(tokens, 2 * channels).slice_cols(channels, channels),
                                  positions,
                                  c.random(channels, taps),
                                  c.random(1, channels),
                                  c.output(tokens, channels)};
      const Tensor grad_out = c.random(tokens, channels);
      const ops::ConvolveBackward backward{silu,
                                           forward.in,
                                           positions,
                                           forward.filters,
                                           forward.bias,
                                           grad_out,
                                           c.output(tokens, 2 * channels).slice_cols(0, channels),
                                           c.output(kF32, channels, taps),
                                           c.output(kF32, 1, channels)};
      ops::ConvolveBackward frozen = backward;
      frozen.grad = c.random(tokens, channels);
      frozen.grad_in = c.output(tokens, channels);
      frozen.bias = frozen.grad_filters = frozen.grad_bias = {};
      // Three sequences in slots of their own, and then more tokens for them.
      const Tensor recent = c.random(kF32, 3, taps * channels);
      const auto generating = [&](const std::vector<int32_t>& at,
                                  const std::vector<int32_t>& slots) {
        const int64_t count = std::ssize(at);
        return ops::Convolve{silu, c.random(count, channels), c.integers(at),    forward.filters,
                             {},   c.output(count, channels), c.integers(slots), recent};
      };
      c.ops = {
          forward,
          ops::Fill{backward.grad_filters},
          ops::Fill{backward.grad_bias},
          backward,
          frozen,
          generating({0, 1, 2, 3, 4, 5, 0, 0, 1, 2}, {2, 2, 2, 2, 2, 2, 0, 1, 1, 1}),
          generating({1, 6}, {0, 2}),
          generating({7, 2, 3, 4, 5, 6, 7, 8, 9, 10, 3, 4}, {2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1})};
      c.results = {{forward.out, grad_out}};
      c.gradients = {{forward.in, backward.grad_in},
                     {forward.filters, backward.grad_filters},
                     {forward.bias, backward.grad_bias}};
    }
  }
}

void add_gates(DType dtype, Cases& cases) {
  for (const auto& [heads, dim] : {Shape{1, 1}, {3, 5}, {4, 6}, {32, 64}}) {
    const int64_t tokens = 9, cols = heads * dim;
    Case& c = cases.emplace_back(fmt::format("{} heads of {}", heads, dim), dtype);
    c.terms = tokens * dim;
    const auto slice = [&] { return c.random(tokens, 2 * cols).slice_cols(cols, cols); };
    const auto room = [&] { return c.output(tokens, 2 * cols).slice_cols(0, cols); };
    const ops::Gate gate{dim == 5 ? ops::Nonlinearity::kGeluTanh : ops::Nonlinearity::kSigmoid,
                         slice(), slice(), room()};
    const ops::GateBackward back{gate.kind, gate.gate, gate.in, slice(), room(), room()};
    const ops::Scale scale{slice(), c.random(kF32, 1, heads), room()};
    const ops::ScaleGradient of_factors{scale.in, slice(), c.output(kF32, 1, heads)};
    c.ops = {gate,       back,
             scale,      ops::Fill{of_factors.grad_factors},
             of_factors, ops::Scale{slice(), scale.factors, room(), slice()}};
    c.results = {{gate.out, back.grad_out}, {scale.out, of_factors.grad_out}};
    c.gradients = {{gate.gate, back.grad_gate},
                   {gate.in, back.grad_in},
                   {scale.factors, of_factors.grad_factors}};
  }
}

void add_group_norm(DType dtype, Cases& cases) {
  enum Form : uint8_t { kPlain, kDeltaNet, kMamba };
  for (const auto& [groups, dim] : {Shape{1, 7}, {4, 6}, {3, 24}, {32, 128}, {2, 960}, {2, 4104}}) {
    for (const Form form : {kPlain, kDeltaNet, kMamba}) {
      const int64_t tokens = 5, cols = groups * dim, gains = form == kMamba ? cols : dim;
      Case& c = cases.emplace_back(fmt::format("{} groups of {}, form {}", groups, dim, int{form}),
                                   dtype);
      c.terms = tokens * cols;
      const auto slice = [&] { return c.random(tokens, 2 * cols).slice_cols(cols, cols); };
      const auto room = [&] { return c.output(tokens, 2 * cols).slice_cols(0, cols); };
      ops::GroupNormBackward backward{{.eps = 1e-3F,
                                       .gates_first = form == kMamba,
                                       .in = slice(),
                                       .scales = c.output(kF32, tokens, groups),
                                       .out = c.output(tokens, cols)},
                                      slice(),
                                      room()};
      ops::GroupNorm& forward = backward.forward;
      c.results = {{forward.out, backward.grad_out}};
      c.gradients = {{forward.in, backward.grad_in}};
      if (form != kPlain) {
        c.gradients.push_back({forward.gate = slice(), backward.grad_gate = room()});
        c.gradients.push_back(
            {forward.weight = c.random(1, gains), backward.grad_weight = c.output(kF32, 1, gains)});
        c.ops = {ops::Fill{backward.grad_weight}};
      }
      ops::GroupNormBackward frozen{forward, backward.grad_out, room(),
                                    forward.gate ? room() : Tensor()};
      c.ops.insert(c.ops.end(), {forward, backward, frozen});
    }
  }
}

void add_time_step(DType dtype, Cases& cases) {
  for (const auto& [tokens, heads] : {Shape{1, 1}, {7, 5}, {300, 32}}) {
    for (const bool is_mamba : {false, true}) {
      Case& c = cases.emplace_back(fmt::format("{}x{}, Mamba {}", tokens, heads, is_mamba), dtype);
      c.terms = tokens;
      const Tensor logits = c.random(tokens, 2 * heads, 3), grads = c.output(tokens, 2 * heads);
      const auto second = [&](const Tensor& both) {
        return is_mamba ? Tensor() : both.slice_cols(heads, heads);
      };
      const ops::TimeStep forward{is_mamba ? 0.05F : 0,          is_mamba ? 3 : INFINITY,
                                  logits.slice_cols(0, heads),   second(logits),
                                  c.random(kF32, 1, heads),      c.random(kF32, 1, heads),
                                  c.output(kF32, tokens, heads), c.output(kF32, tokens, heads)};
      const ops::TimeStepBackward backward{forward,
                                           c.random(kF32, tokens, heads),
                                           c.random(kF32, tokens, heads),
                                           grads.slice_cols(0, heads),
                                           second(grads),
                                           c.output(kF32, 1, heads),
                                           c.output(kF32, 1, heads)};
      c.ops = {forward, ops::Fill{backward.grad_step_bias}, ops::Fill{backward.grad_log_rates},
               backward};
      if (is_mamba) continue;  // Its limits are kinks, which a finite difference would step across.
      c.results = {{forward.log_decay, backward.grad_log_decay},
                   {forward.beta, backward.grad_beta}};
      c.gradients = {{logits, grads},
                     {forward.step_bias, backward.grad_step_bias},
                     {forward.log_rates, backward.grad_log_rates}};
    }
  }
}

}  // namespace

std::vector<CaseFamily> mixer_cases() {
  return {{"rope", add_rope},
          {"attention", add_attention},
          {"paged_attention", add_paged_attention},
          {"linear_attention", add_linear_attention},
          {"convolve", add_convolve},
          {"gates", add_gates},
          {"group_norm", add_group_norm},
          {"time_step", add_time_step}};
}

}  // namespace weft::test
