// The families' tests hold the tape to Transformers on the blocks that exist. These try it on other
// shapes, where values are used twice and gradients meet, against finite differences.

#include <gtest/gtest.h>

#include <numeric>

#include "backends/devices.h"
#include "model/layers/attention.h"
#include "model/layers/mlp.h"
#include "model/layers/norm.h"
#include "model/model.h"
#include "model/tape/arithmetic.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr int64_t kWidth = 8;

struct Parts {
  Norm first_norm, second_norm;
  Layer attend;
  Mlp mlp;
  Linear linear;
};

struct OddBlock {
  const char* name;
  Var (*run)(const Parts& parts, const Var& x);

  Layer build(const Builder& builder) const {
    const NormSpec norm{.eps = 1e-2F};
    const Parts parts{
        {builder, "first", norm},
        {builder, "second", norm},
        AttentionSpec{.heads = 2, .kv_heads = 1, .head_dim = 4, .out_bias = true}.build(builder),
        {builder, {.intermediate = 12, .bias = true}},
        {builder, "linear", kWidth, kWidth, LinearSpec::Split::kNone, true}};
    return [parts, function = run](const Var& x) { return function(parts, x); };
  }
  bool operator==(const OddBlock&) const = default;
};

void PrintTo(const OddBlock& block, std::ostream* out) { *out << block.name; }

const OddBlock kOddBlocks[] = {
    {"NormsAfter",
     [](const Parts& p, const Var& x) {
       const Var y = x + p.first_norm(p.attend(x));
       return y + p.second_norm(p.mlp(y));
     }},
    {"SideBySide",
     [](const Parts& p, const Var& x) {
       const Var normed = p.first_norm(x);
       const Var y = x + p.attend(normed);
       return y + p.mlp(normed);
     }},
    {"ScaledBranch",
     [](const Parts& p, const Var& x) { return x + scaled(p.mlp(p.first_norm(x)), 0.3F); }},
    {"UsedAgainAfterItsSum", [](const Parts& p, const Var& x) {
       const Var update = p.linear(x + x);
       const Var normed = p.first_norm(x + update);
       return normed * update + update;
     }}};

class OddModel {
 public:
  explicit OddModel(const OddBlock& block)
      : model_(*backend_, Groups::alone(), config_with(block), {}, {DType::kF32, true, 1 << 20}) {
    set_start_weights(model_.weights, {}, 0);
  }

  // Returns the summed loss. With a tape, the parameters' gradients are left in the weights.
  double run(bool with_tape, Recompute recompute = Recompute::kNone) {
    const Batch batch{{3, 1, 4, 1, 5, 9, 2}, {1, 4, 1, kNoTarget, 9, 2, 6}, {0, 4, 7}};
    const Rows tokens = model_.weights.token_rows(batch.size(), batch.size());
    Pass pass{.tokens = tokens,
              .weights = model_.weights,
              .inputs = upload_inputs(tokens, {}, model_.decoder.config(), {batch}),
              .recompute = recompute,
              .tape = Tape(with_tape)};
    const Tensor hidden = model_.decoder.forward(pass, 0, {})[0];
    const std::vector<float> ones(batch.supervised(), 1);
    const std::vector<float> losses = to_floats(
        model_.decoder.losses(pass, hidden, with_tape ? Tensor::borrow(ones) : Tensor(), {}));
    if (with_tape) Decoder::backward(pass, {hidden});
    return std::accumulate(losses.begin(), losses.end(), 0.0);
  }

  const Model* operator->() const { return &model_; }

 private:
  static ModelConfig config_with(const OddBlock& block) {
    ModelConfig config;
    config.vocab = 10;
    config.width = kWidth;
    config.final_norm.eps = 1e-2F;
    config.init_stddev = config.output_init_stddev = 0.4F;
    config.add_layers(block, 2);
    return config;
  }

  std::unique_ptr<Backend> backend_ = open_device("reference");
  Model model_;
};

class OddBlocks : public testing::TestWithParam<OddBlock> {};

// Along one random direction for each parameter. Richardson's combination of two central
// differences has an error far below the difference between the two, which therefore bounds it.
TEST_P(OddBlocks, GradientsMatchFiniteDifferences) {
  constexpr float kStep = 0x1p-9F;
  OddModel model(GetParam());
  // Each of a loss's roundings to fp32 is 2^-24 of it at most, and the chain has fewer than 16^2.
  const double noise = 16 * 0x1p-24 * model.run(true) / kStep;
  int telling = 0;
  for (const Bucket& bucket : model->weights.buckets()) {
    for (const Bucket::Owned& owned : bucket.owned()) {
      const Tensor values = owned.of(bucket.master());
      const std::vector<float> start = to_floats(values), grad = to_floats(owned.of(bucket.grads));
      const auto sign = [](size_t i) { return RandomKey{7}.uniform(i) < 0.5F ? -1.0F : 1.0F; };
      const auto loss_at = [&](float step) {
        for (size_t i = 0; i < start.size(); ++i)
          values.data<float>()[i] = start[i] + step * sign(i);
        return model.run(false);
      };
      const auto slope = [&](float step) { return (loss_at(step) - loss_at(-step)) / (2 * step); };
      const double fine = slope(kStep), coarse = slope(2 * kStep);
      loss_at(0);
      double along = 0;
      for (size_t i = 0; i < grad.size(); ++i) along += grad[i] * sign(i);
      const double bound = std::abs(fine - coarse) + noise;
      EXPECT_NEAR(along, (4 * fine - coarse) / 3, bound) << owned.region.name;
      telling += std::abs(along) > 10 * bound ? 1 : 0;
    }
  }
  EXPECT_GE(telling, 6) << "the bound would hide a wrong gradient";
}

TEST_P(OddBlocks, RecomputingChangesNoGradientAndLeavesNothingInTheArena) {
  const auto gradients = [](Recompute recompute) {
    OddModel model(GetParam());
    model.run(true, recompute);
    EXPECT_EQ(model->arena.in_use(), 0);
    std::vector<std::vector<float>> all;
    for (const Bucket& bucket : model->weights.buckets()) all.push_back(to_floats(bucket.grads));
    return all;
  };
  EXPECT_EQ(gradients(Recompute::kSelective), gradients(Recompute::kNone));
  EXPECT_EQ(gradients(Recompute::kFull), gradients(Recompute::kNone));
}

INSTANTIATE_TEST_SUITE_P(, OddBlocks, testing::ValuesIn(kOddBlocks),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace weft
