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
      : out(op.q.size()),
        grad_q(op.q.size()),
        grad_k(op.k.size()),
        grad_v(op.k.size()),
        heads_(op.heads),
        q_(to_floats(op.q)),
        k_(to_floats(op.k)),
        v_(to_floats(op.v)),
        grad_out_(to_floats(op.grad_out)) {
    for (int64_t head = 0; head < heads_.query_heads; ++head) {
      own_grad_k_.assign(grad_k.size(), {});
      own_grad_v_.assign(grad_v.size(), {});
      for (int64_t s = 0; s < op.sequences.count(); ++s) {
        const int64_t start = op.sequences.host[s];
        for (int64_t t = start; t < op.sequences.host[s + 1]; ++t)
          add_query(head, start + ops::first_visible(t - start, heads_.window), t);
      }
      // cuDNN rounds each query head's share before it sums the group.
      for (size_t i = 0; i < grad_k.size(); ++i) {
        grad_k[i].add(own_grad_k_[i].value, 1);
        grad_k[i].rounded += own_grad_k_[i].rounded;
        grad_v[i].add(own_grad_v_[i].value, 1);
        grad_v[i].rounded += own_grad_v_[i].rounded;
      }
    }
  }

  std::vector<Entry> out, grad_q, grad_k, grad_v;

 private:
  // The query at token t sees the keys from `first` to t.
  void add_query(int64_t head, int64_t first, int64_t t) {
    const int64_t dim = heads_.dim, count = t + 1 - first;
    const int64_t query = (t * heads_.query_heads + head) * dim;
    const auto key = [&](int64_t j) {
      return ((first + j) * heads_.kv_heads + head / heads_.group()) * dim;
    };
    const auto dot = [&](const float& a, const float& b) {
      return std::inner_product(&a, &a + dim, &b, 0.0);
    };
    std::vector<double> p(count), grad_p(count);
    for (int64_t j = 0; j < count; ++j) {
      p[j] = std::exp(heads_.scale * dot(q_[query], k_[key(j)]));
      grad_p[j] = dot(grad_out_[query], v_[key(j)]);
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);

    // The softmax's backward subtracts grad_out · out, where both p and out have been rounded.
    Entry shift;
    for (int64_t j = 0; j < count; ++j) {
      p[j] /= total;
      shift.add(p[j] * grad_p[j], 1);
      for (int64_t c = 0; c < dim; ++c) out[query + c].add(p[j] * v_[key(j) + c], 1);
    }
    for (int64_t c = 0; c < dim; ++c)
      shift.rounded += square(grad_out_[query + c] * out[query + c].value);

    std::vector<double> mean_key(dim);
    for (int64_t j = 0; j < count; ++j) {
      const double weight = heads_.scale * p[j];
      const double grad_score = weight * (grad_p[j] - shift.value);  // Rounded, as p was.
      for (int64_t c = 0, at = key(j); c < dim; ++c, ++at) {
        own_grad_v_[at].add(p[j] * grad_out_[query + c], 1);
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
  std::vector<float> q_, k_, v_, grad_out_;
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

ops::AttentionBackward add_packed_attention(Case& c, const ops::Heads& heads,
                                            const std::vector<int32_t>& lengths) {
  const ops::Sequences sequences = c.sequences(lengths);
  const int64_t tokens = sequences.host.back(), q = heads.query_width(), k = heads.kv_width();
  const Tensor in = c.random(tokens, q + 2 * k), grads = c.output(tokens, q + 2 * k);
  ops::AttentionBackward op{heads,
                            sequences,
                            in.slice_cols(0, q),
                            in.slice_cols(q, k),
                            in.slice_cols(q + k, k),
                            c.output(tokens, q),
                            c.output(DType::kF32, tokens, heads.query_heads),
                            c.random(tokens, q),
                            grads.slice_cols(0, q),
                            grads.slice_cols(q, k),
                            grads.slice_cols(q + k, k)};
  c.ops = {ops::Attention{heads, sequences, op.q, op.k, op.v, op.out, op.lse}, op};
  return op;
}

// The path, the size of a head, and the window.
class PackedAttention : public testing::TestWithParam<std::tuple<CudaSettings, int, int>> {};

TEST_P(PackedAttention, EveryGradientIsWithinItsRoundings) {
  const auto& [settings, dim, window] = GetParam();
  std::string absence;
  const auto backend = open_cuda_as(settings, absence);
  if (!backend) GTEST_SKIP() << absence;
  // Lengths on both sides of the tiles' edges, and enough for several padded batches.
  std::vector<int32_t> lengths = {70, 1, 600, 129, 2, 128, 257, 64, 191};
  for (int32_t i = 0; i < 40; ++i) lengths.push_back(3 + 7 * i % 45);
  Case c("packed", DType::kBF16);
  const ops::AttentionBackward op =
      add_packed_attention(c, {6, 2, dim, window, 1 / std::sqrt(static_cast<float>(dim))}, lengths);

  testing::internal::CaptureStderr();
  const std::vector<Tensor> after = c.run_on(*backend);
  const std::string notes = testing::internal::GetCapturedStderr();
  // Before Hopper, cuDNN has no backward for heads over 128. Nothing else may fall back.
  if (dim <= 128 || settings.sm == 90) {
    EXPECT_EQ(notes, "");
  }
  EXPECT_EQ(notes.find("wrong results"), std::string::npos) << notes;

  const ExactAttention exact(op);
  for (const auto& [name, tensor, entries] : {std::tuple("out", &op.out, &exact.out),
                                              {"grad_q", &op.grad_q, &exact.grad_q},
                                              {"grad_k", &op.grad_k, &exact.grad_k},
                                              {"grad_v", &op.grad_v, &exact.grad_v}}) {
    const double worst = worst_error(c.view_in(after, *tensor), *entries);
    RecordProperty(name, fmt::format("{:.2f}", worst));
    EXPECT_LE(worst, 1) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(, PackedAttention,
                         testing::Combine(testing::Values(CudaSettings{80, true},
                                                          CudaSettings{89, true},
                                                          CudaSettings{90, true}, CudaSettings{80},
                                                          CudaSettings{89}, CudaSettings{90}),
                                          testing::Values(64, 128, 256), testing::Values(0, 100)),
                         [](const auto& test) {
                           return fmt::format("{}_head_{}_window_{}",
                                              std::get<0>(test.param).name(),
                                              std::get<1>(test.param), std::get<2>(test.param));
                         });

// The generation, and the size of a head.
class AttentionWorkspace : public testing::TestWithParam<std::tuple<int, int>> {};

// Padded whole, one long sequence among many short ones would take a hundred times the plan.
TEST_P(AttentionWorkspace, IsWithinThePlan) {
  const auto [sm, dim] = GetParam();
  std::string absence;
  const auto backend = open_cuda_as({sm}, absence);
  if (!backend) GTEST_SKIP() << absence;
  std::vector<int32_t> lengths(200, 10);
  lengths[100] = 5000;
  Case c("long among short", DType::kBF16);
  const ops::AttentionBackward op = add_packed_attention(c, {16, 4, dim, 0, 0.1F}, lengths);
  DryBackend dry(backend->info(), {op.q.rows, op.sequences.longest(), true});
  for (const ops::Op& each : c.ops) dry.run(each);

  c.run_on(*backend);
  int64_t workspace = backend->peak_bytes();
  for (const Tensor& tensor : c.tensors) workspace -= tensor.bytes();
  RecordProperty("share", fmt::format("{:.2f}", 1.0 * workspace / dry.workspace_bytes()));
  EXPECT_LE(workspace, dry.workspace_bytes());
  EXPECT_GE(workspace, dry.workspace_bytes() / 2);
}

INSTANTIATE_TEST_SUITE_P(, AttentionWorkspace,
                         testing::Combine(testing::Values(80, 90), testing::Values(72, 128)),
                         [](const auto& test) {
                           return fmt::format("sm_{}_head_{}", std::get<0>(test.param),
                                              std::get<1>(test.param));
                         });

}  // namespace
}  // namespace weft::test
