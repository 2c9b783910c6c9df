// Attention's gradients over packed sequences at real sizes of head, on each GPU generation's path.
// Every entry has a tolerance of its own, which is about 2% of its usual size.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/case.h"
#include "backends/dry/dry.h"
#include "backends/hardware.h"
#include "support/testing.h"

namespace weft::test {
namespace {

double square(double x) { return x * x; }

// An exact value, and the summed squares of the terms in it that a bf16 kernel may round.
struct Entry {
  double value = 0, rounded = 0;

  void add(double term, double roundings) {
    value += term;
    rounded += roundings * square(term);
  }
  // A rounding errs evenly within 2^-8 of its term, independently of the others, and the result is
  // rounded too. Four times the root of the summed squares is seven standard deviations or more.
  double tolerance() const { return 0x1p-8 * (4 * std::sqrt(rounded) + std::abs(value)); }
};

// Attention and its gradients in double, for one query head over one sequence at a time.
class ExactAttention {
 public:
  explicit ExactAttention(const ops::AttentionBackward& op)
      : out(op.out.size()),
        grad_q(op.q.size()),
        grad_k(op.k.size()),
        grad_v(op.v.size()),
        heads_(op.heads),
        q_(to_floats(op.q)),
        k_(to_floats(op.k)),
        v_(to_floats(op.v)),
        grad_out_(to_floats(op.grad_out)),
        sinks_(op.sinks ? to_floats(op.sinks) : std::vector(heads_.query_heads, -HUGE_VALF)) {
    for (int64_t head = 0; head < heads_.query_heads; ++head) {
      own_grad_k_.assign(grad_k.size(), {});
      own_grad_v_.assign(grad_v.size(), {});
      for (int64_t s = 0; s < op.sequences.count(); ++s) {
        const int64_t start = op.sequences.host[s];
        for (int64_t t = start; t < op.sequences.host[s + 1]; ++t)
          add_query(head, start + ops::first_visible(t - start, heads_.window), t);
      }
      // cuDNN rounds each query head's share before it sums the group.
      add_rounded(own_grad_k_, grad_k);
      add_rounded(own_grad_v_, grad_v);
    }
  }

  std::vector<Entry> out, grad_q, grad_k, grad_v;

 private:
  static void add_rounded(const std::vector<Entry>& terms, std::vector<Entry>& sums) {
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i].add(terms[i].value, 1);
      sums[i].rounded += terms[i].rounded;
    }
  }

  // The query at token t sees the keys from `first` to t.
  void add_query(int64_t head, int64_t first, int64_t t) {
    const int64_t dim = heads_.dim, v_dim = heads_.v_dim(), count = t + 1 - first;
    const int64_t query = (t * heads_.query_heads + head) * dim, result = query / dim * v_dim;
    const auto seen = [&](int64_t j) {
      return (first + j) * heads_.kv_heads + head / heads_.group();
    };
    const auto dot = [&](const float& a, const float& b, int64_t size) {
      return std::inner_product(&a, &a + size, &b, 0.0);
    };
    std::vector<double> scores(count), p(count), grad_p(count);
    for (int64_t j = 0; j < count; ++j) {
      scores[j] = heads_.score(dot(q_[query], k_[seen(j) * dim], dim));
      p[j] = std::exp(scores[j]);
      grad_p[j] = dot(grad_out_[result], v_[seen(j) * v_dim], v_dim);
    }
    const double total = std::accumulate(p.begin(), p.end(), std::exp(double{sinks_[head]}));

    // The softmax's backward subtracts grad_out · out, where both p and out have been rounded.
    Entry shift;
    for (int64_t j = 0; j < count; ++j) {
      p[j] /= total;
      shift.add(p[j] * grad_p[j], 1);
      for (int64_t c = 0, at = seen(j) * v_dim; c < v_dim; ++c, ++at) {
        out[result + c].add(p[j] * v_[at], 1);
        own_grad_v_[at].add(p[j] * grad_out_[result + c], 1);
      }
    }
    for (int64_t c = 0; c < v_dim; ++c)
      shift.rounded += square(grad_out_[result + c] * out[result + c].value);

    std::vector<double> mean_key(dim);
    for (int64_t j = 0; j < count; ++j) {
      const double weight = heads_.slope(scores[j]) * p[j];
      const double grad_score = weight * (grad_p[j] - shift.value);  // Rounded, as p was.
      for (int64_t c = 0, at = seen(j) * dim; c < dim; ++c, ++at) {
        own_grad_k_[at].add(grad_score * q_[query + c], 2);
        own_grad_k_[at].rounded += square(weight * q_[query + c]) * shift.rounded;
        grad_q[query + c].add(grad_score * k_[at], 2);
        mean_key[c] += weight * k_[at];
      }
    }
    for (int64_t c = 0; c < dim; ++c)
      grad_q[query + c].rounded += square(mean_key[c]) * shift.rounded;
  }

  ops::Heads heads_;
  std::vector<float> q_, k_, v_, grad_out_, sinks_;
  std::vector<Entry> own_grad_k_, own_grad_v_;
};

// The largest error, as a share of its entry's tolerance.
double worst_error(const Tensor& actual, const std::vector<Entry>& exact) {
  const std::vector<float> values = to_floats(actual);
  double worst = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const double share = std::abs(values[i] - exact[i].value) / exact[i].tolerance();
    if (std::isnan(share)) return HUGE_VAL;
    worst = std::max(worst, share);
  }
  return worst;
}

// A family's heads, but fewer of them. The scale gives scores of unit variance, so a cap must be
// low to bend them.
struct HeadShape {
  int64_t query_heads, kv_heads, dim, value_dim, window = 0;
  float cap = 0;
  bool has_sinks = false;

  ops::Heads heads() const {
    return {query_heads, kv_heads, dim, window, 1 / std::sqrt(static_cast<float>(dim)),
            cap,         value_dim};
  }
  std::string name() const {
    return fmt::format("head_{}_{}_window_{}{}{}", dim, value_dim, window, cap > 0 ? "_cap" : "",
                       has_sinks ? "_sinks" : "");
  }
};

ops::AttentionBackward add_packed_attention(Case& c, const HeadShape& shape,
                                            const std::vector<int32_t>& lengths) {
  const ops::Heads heads = shape.heads();
  const ops::Sequences sequences = c.sequences(lengths);
  const int64_t tokens = sequences.host.back(), q = heads.query_width(), k = heads.kv_width(),
                v = heads.value_width();
  const Tensor in = c.random(tokens, q + k + v), grads = c.output(tokens, q + k + v);
  ops::AttentionBackward op{heads,
                            sequences,
                            in.slice_cols(0, q),
                            in.slice_cols(q, k),
                            in.slice_cols(q + k, v),
                            c.output(tokens, heads.out_width()),
                            c.output(DType::kF32, tokens, heads.query_heads),
                            c.random(tokens, heads.out_width()),
                            grads.slice_cols(0, q),
                            grads.slice_cols(q, k),
                            grads.slice_cols(q + k, v),
                            shape.has_sinks ? c.random(1, heads.query_heads, 3) : Tensor()};
  c.ops = {ops::Attention{heads, sequences, op.q, op.k, op.v, op.out, op.lse, op.sinks}, op};
  return op;
}

std::string name_of_test(const testing::TestParamInfo<std::tuple<CudaSettings, HeadShape>>& test) {
  return std::get<0>(test.param).name() + "_" + std::get<1>(test.param).name();
}

class PackedAttention : public testing::TestWithParam<std::tuple<CudaSettings, HeadShape>> {};

void expect_exact_gradients(const CudaSettings& settings, const HeadShape& shape,
                            const std::vector<int32_t>& lengths) {
  std::string absence;
  const auto backend = open_cuda_as(settings, absence);
  if (!backend) GTEST_SKIP() << absence;
  Case c("packed", DType::kBF16);
  const ops::AttentionBackward op = add_packed_attention(c, shape, lengths);

  testing::internal::CaptureStderr();
  const std::vector<Tensor> after = c.run_on(*backend);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");  // No kernel has fallen back.

  const ExactAttention exact(op);
  for (const auto& [name, tensor, entries] : {std::tuple("out", &op.out, &exact.out),
                                              {"grad_q", &op.grad_q, &exact.grad_q},
                                              {"grad_k", &op.grad_k, &exact.grad_k},
                                              {"grad_v", &op.grad_v, &exact.grad_v}}) {
    const double worst = worst_error(c.view_in(after, *tensor), *entries);
    testing::Test::RecordProperty(name, fmt::format("{:.2f}", worst));
    EXPECT_LE(worst, 1) << name;
  }
}

TEST_P(PackedAttention, EveryGradientIsWithinItsRoundings) {
  // Lengths on both sides of the tiles' edges, and enough for several padded batches.
  std::vector<int32_t> lengths = {70, 1, 600, 129, 2, 128, 257, 64, 191};
  for (int32_t i = 0; i < 40; ++i) lengths.push_back(3 + 7 * i % 45);
  expect_exact_gradients(std::get<0>(GetParam()), std::get<1>(GetParam()), lengths);
}

class OnePassAttention : public testing::TestWithParam<std::tuple<CudaSettings, HeadShape>> {};

// Odd and even counts of key tiles, whose last has one tile of queries or two.
TEST_P(OnePassAttention, EveryGradientIsWithinItsRoundings) {
  const auto& [settings, shape] = GetParam();
  expect_exact_gradients(settings, shape, {70, 1, 830, 129, 257, 64, 600, 511});
  expect_exact_gradients(settings, shape, {384, 384});
}

INSTANTIATE_TEST_SUITE_P(, OnePassAttention,
                         testing::Combine(testing::Values(CudaSettings{.sm = 90, .one_pass = true}),
                                          testing::Values(HeadShape{2, 2, 64, 64},
                                                          HeadShape{7, 1, 64, 64, 0, 0, true},
                                                          HeadShape{2, 2, 128, 128},
                                                          HeadShape{3, 1, 128, 128, 0, 0, true})),
                         name_of_test);

INSTANTIATE_TEST_SUITE_P(
    Flash, PackedAttention,
    testing::Combine(testing::Values(CudaSettings{80}, CudaSettings{89}, CudaSettings{90}),
                     testing::Values(HeadShape{6, 2, 64, 64}, HeadShape{8, 1, 64, 64, 128, 0, true},
                                     HeadShape{2, 2, 96, 96}, HeadShape{6, 2, 128, 128},
                                     HeadShape{4, 2, 128, 128, 100, 2}, HeadShape{2, 2, 192, 128},
                                     HeadShape{4, 1, 256, 256}, HeadShape{4, 2, 256, 256, 100, 2},
                                     HeadShape{4, 2, 512, 512},
                                     HeadShape{2, 1, 328, 512, 100, 2, true})),
    name_of_test);
INSTANTIATE_TEST_SUITE_P(
    Cudnn, PackedAttention,
    testing::Combine(testing::Values(CudaSettings{80, true}, CudaSettings{89, true},
                                     CudaSettings{90, true}),
                     testing::Values(HeadShape{6, 2, 64, 64}, HeadShape{6, 2, 64, 64, 100},
                                     HeadShape{6, 2, 128, 128}, HeadShape{6, 2, 128, 128, 100},
                                     HeadShape{2, 2, 192, 128}, HeadShape{4, 1, 256, 256},
                                     HeadShape{4, 2, 256, 256, 100})),
    name_of_test);

class AttentionWorkspace : public testing::TestWithParam<std::tuple<CudaSettings, HeadShape>> {};

void expect_planned_workspace(const CudaSettings& settings, const HeadShape& shape,
                              const std::vector<int32_t>& lengths, bool uneven) {
  std::string absence;
  const auto backend = open_cuda_as(settings, absence);
  if (!backend) GTEST_SKIP() << absence;
  Case c("workspace", DType::kBF16);
  const ops::AttentionBackward op = add_packed_attention(c, shape, lengths);
  DryBackend dry(backend->info(), {op.q.rows, op.sequences.longest(), uneven});
  const int64_t for_matmuls = dry.workspace_bytes();
  for (const ops::Op& each : c.ops) dry.run(each);

  c.run_on(*backend);
  int64_t workspace = backend->peak_bytes();
  for (const Tensor& tensor : c.tensors) workspace -= tensor.bytes();
  const int64_t for_attention = dry.workspace_bytes() - for_matmuls;
  testing::Test::RecordProperty("share", fmt::format("{:.2f}", 1.0 * workspace / for_attention));
  EXPECT_LE(workspace, dry.workspace_bytes());
  EXPECT_GE(workspace, for_attention / 2);
}

// Padded whole, one long sequence among many short ones would take a hundred times the plan.
TEST_P(AttentionWorkspace, IsWithinThePlanForUnevenSequences) {
  std::vector<int32_t> lengths(200, 10);
  lengths[100] = 5000;
  expect_planned_workspace(std::get<0>(GetParam()), std::get<1>(GetParam()), lengths, true);
}

TEST_P(AttentionWorkspace, IsWithinThePlanForEvenSequences) {
  expect_planned_workspace(std::get<0>(GetParam()), std::get<1>(GetParam()), {1024, 1024}, false);
}

INSTANTIATE_TEST_SUITE_P(
    Cudnn, AttentionWorkspace,
    testing::Values(std::tuple(CudaSettings{80, true}, HeadShape{16, 4, 72, 72}),
                    std::tuple(CudaSettings{80, true}, HeadShape{16, 4, 128, 128}),
                    std::tuple(CudaSettings{90, true}, HeadShape{16, 4, 72, 72}),
                    std::tuple(CudaSettings{90, true}, HeadShape{16, 4, 128, 128}),
                    std::tuple(CudaSettings{90, true}, HeadShape{16, 16, 192, 128}),
                    std::tuple(CudaSettings{90, true}, HeadShape{16, 4, 256, 256})),
    name_of_test);
INSTANTIATE_TEST_SUITE_P(Flash, AttentionWorkspace,
                         testing::Combine(testing::Values(CudaSettings{90}),
                                          testing::Values(HeadShape{8, 8, 256, 256, 512},
                                                          HeadShape{2, 1, 512, 512})),
                         name_of_test);

}  // namespace
}  // namespace weft::test
