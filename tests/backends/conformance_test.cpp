// Every back end present against `reference`, and `reference` against finite differences.

#include <algorithm>
#include <cmath>
#include <set>

#include "backends/case.h"
#include "backends/hardware.h"
#include "core/parallel.h"
#include "kernels/host.h"
#include "ops/dispatch.h"
#include "ops/host_backend.h"
#include "support/testing.h"

namespace weft::test {
namespace {

constexpr double kFloatRounding = 0x1p-24;

double rounding_of(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::kE4M3 ? 0x1p-4 : 0x1p-3;
  return dtype == DType::kBF16 ? 0x1p-8 : kFloatRounding;
}

double largest_finite(const std::vector<float>& values) {
  double largest = 0;
  for (const float value : values) {
    if (std::isfinite(value)) largest = std::max<double>(largest, std::abs(value));
  }
  return largest;
}

// Each side rounds its result once. Before that, a back end works in fp32: a formula takes at most
// some 16 roundings, and those of a sum of n terms add up like a random walk, here to 4 sqrt(n).
// These, and roundings of intermediate values, scale with the tensor and not with the element.
testing::AssertionResult agrees(const Case& c, const Tensor& actual, const Tensor& expected) {
  if (expected.dtype == DType::kI32) {
    const bool same = bytes_of(actual) == bytes_of(expected);
    return same ? testing::AssertionSuccess() : testing::AssertionFailure() << "integers differ";
  }
  const std::vector<float> got = to_floats(actual);
  const std::vector<float> want = to_floats(expected);
  const double working = (16 + 4 * std::sqrt(c.terms)) * kFloatRounding +
                         static_cast<double>(c.roundings) * rounding_of(c.dtype);
  // Below its normal range, e4m3 has steps of a fixed size.
  const double floor =
      working * largest_finite(want) + (expected.dtype == DType::kE4M3 ? 0x1p-9 : 0);
  for (size_t i = 0; i < want.size(); ++i) {
    const double bound = floor + 2 * rounding_of(expected.dtype) * std::abs(want[i]);
    if (std::isnan(want[i]) ? std::isnan(got[i]) : std::abs(got[i] - want[i]) <= bound) continue;
    return testing::AssertionFailure()
           << fmt::format("{} at [{}, {}] is {}, not {} ± {:.2g}", expected.describe(),
                          i / expected.cols, i % expected.cols, got[i], want[i], bound);
  }
  return testing::AssertionSuccess();
}

std::deque<Case> cases_of(const CaseFamily& family, std::initializer_list<DType> dtypes) {
  std::deque<Case> cases;
  for (const DType dtype : dtypes) family.add_cases(dtype, cases);
  return cases;
}

// Whole tensors are compared, inputs too, so that a write outside a view shows.
std::vector<std::string> disagreements(Backend& backend, const CaseFamily& family,
                                       std::initializer_list<DType> dtypes) {
  const auto reference = open_device("reference");
  std::vector<std::string> found;
  for (Case& c : cases_of(family, dtypes)) {
    const std::vector<Tensor> actual = c.run_on(backend);
    const std::vector<Tensor> expected = c.run_on(*reference);
    std::set<size_t> compared;
    for (const Tensor& tensor : c.unspecified) compared.insert(c.owner_of(tensor));
    for (size_t i = 0; i < c.ops.size(); ++i) {
      const ops::Signature signature = ops::signature_of(c.ops[i]);
      for (const ops::Argument& argument : signature.arguments) {
        if (!*argument.tensor || argument.access == ops::Access::kPrivate) continue;
        const size_t owner = c.owner_of(*argument.tensor);
        if (!compared.insert(owner).second) continue;
        const testing::AssertionResult result = agrees(c, actual[owner], expected[owner]);
        if (result) continue;
        found.push_back(fmt::format("{}, {}: in `{}` of operation {}, {}: {}", c.name,
                                    name_of(c.dtype), argument.name, i, signature.name,
                                    result.message()));
      }
    }
  }
  return found;
}

void expect_conformance(Backend& backend, const CaseFamily& family,
                        std::initializer_list<DType> dtypes = {DType::kF32, DType::kBF16}) {
  for (const std::string& failure : disagreements(backend, family, dtypes))
    ADD_FAILURE() << failure;
}

const CaseFamily& family_named(const std::string& name) {
  return *std::ranges::find(case_families(), name, &CaseFamily::name);
}

class Conformance : public testing::TestWithParam<std::tuple<std::string, size_t>> {};

TEST_P(Conformance, MatchesReference) {
  const auto& [device, family] = GetParam();
  if (const std::string why = absence_of(device); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device(device);
  if (case_families()[family].name == "fp8" && !backend->info().has_fp8) GTEST_SKIP() << "no fp8";
  expect_conformance(*backend, case_families()[family]);
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         testing::Combine(testing::Values("cpu", "cuda", "sycl"),
                                          testing::Range<size_t>(0, case_families().size())),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" +
                                  case_families()[std::get<1>(test.param)].name;
                         });

class DeterministicCuda : public testing::TestWithParam<size_t> {};

TEST_P(DeterministicCuda, MatchesReferenceAndItself) {
  if (const std::string why = absence_of("cuda"); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device("cuda");
  backend->make_deterministic();
  const CaseFamily& family = case_families()[GetParam()];
  if (family.name == "fp8" && !backend->info().has_fp8) GTEST_SKIP() << "no fp8";
  expect_conformance(*backend, family);
  for (const Case& c : cases_of(family, {DType::kF32, DType::kBF16})) {
    const auto same = [](const Tensor& a, const Tensor& b) { return bytes_of(a) == bytes_of(b); };
    EXPECT_TRUE(std::ranges::equal(c.run_on(*backend), c.run_on(*backend), same)) << c.name;
  }
}

INSTANTIATE_TEST_SUITE_P(, DeterministicCuda, testing::Range<size_t>(0, case_families().size()),
                         [](const auto& test) { return case_families()[test.param].name; });

TEST(Cuda, MlpsOfRealSizesMatchReference) {
  if (const std::string why = absence_of("cuda"); !why.empty()) GTEST_SKIP() << why;
  expect_conformance(*open_device("cuda"), real_mlps(), {DType::kBF16});
}

class DecodingMatmuls : public testing::TestWithParam<CudaSettings> {};

TEST_P(DecodingMatmuls, MatchReference) {
  std::string absence;
  const auto backend = open_cuda_as(GetParam(), absence);
  if (!backend) GTEST_SKIP() << absence;
  expect_conformance(*backend, decoding_matmuls(), {DType::kBF16});
}

TEST_P(DecodingMatmuls, MatchReferenceInFourAndEightBits) {
  std::string absence;
  const auto backend = open_cuda_as(GetParam(), absence);
  if (!backend) GTEST_SKIP() << absence;
  expect_conformance(*backend, real_packed_matmuls(), {DType::kBF16});
}

INSTANTIATE_TEST_SUITE_P(, DecodingMatmuls,
                         testing::Values(CudaSettings{89}, CudaSettings{90}, CudaSettings{120}),
                         [](const auto& test) { return test.param.name(); });

template <class Op>
constexpr bool kHasPortableKernel =
    requires(kernels::HostLauncher launcher, Op op) { kernels::launch(launcher, op); };

// Runs every portable kernel, those that `cpu` overrides too, so that no machine leaves one
// untested.
class PortableBackend : public HostBackend {
 public:
  PortableBackend() : HostBackend("portable", "", DType::kF32) {}

  void execute(const ops::Op& op) override {
    ops::dispatch(op, kernels::HostLauncher(),
                  [&]<class Op>(const Op& own)
                    requires(!kHasPortableKernel<Op>)
                  { cpu_->execute(own); });
  }

 private:
  std::unique_ptr<Backend> cpu_ = open_device("cpu");
};

class PortableKernels : public testing::TestWithParam<std::string> {};

TEST_P(PortableKernels, MatchReference) {
  PortableBackend backend;
  expect_conformance(backend, family_named(GetParam()));
}

INSTANTIATE_TEST_SUITE_P(, PortableKernels,
                         testing::Values("rows", "norm", "activation", "rope", "experts", "losses",
                                         "sample", "adamw", "adamw8", "packed"),
                         [](const auto& test) { return test.param; });

TEST(Cpu, ResultsAreTheSameBytesOnAnyNumberOfThreads) {
  const auto cpu = open_device("cpu");
  const int usual = thread_count();
  for (const char* family : {"rows", "rope", "experts", "sample", "paged_attention"}) {
    for (const Case& c : cases_of(family_named(family), {DType::kF32})) {
      set_thread_count(1);
      const std::vector<Tensor> alone = c.run_on(*cpu);
      set_thread_count(3);
      const std::vector<Tensor> shared = c.run_on(*cpu);
      for (size_t i = 0; i < alone.size(); ++i) {
        EXPECT_TRUE(bytes_of(alone[i]) == bytes_of(shared[i])) << family << ", " << c.name;
      }
    }
  }
  set_thread_count(usual);
}

TEST(Cpu, ARowOfASmallBatchGivesTheSameBytesAlone) {
  constexpr int64_t kRows = 15;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Case c("", dtype);
    const Tensor x = c.random(kRows, 200), weight = c.random(70, 200);
    const Tensor together = c.output(kRows, 70), alone = c.output(kRows, 70);
    c.ops = {ops::Matmul{.a = x, .b = weight, .out = together}};
    for (int64_t r = 0; r < kRows; ++r) {
      c.ops.emplace_back(
          ops::Matmul{.a = x.slice_rows(r, 1), .b = weight, .out = alone.slice_rows(r, 1)});
    }
    const std::vector<Tensor> after = c.run_on(*open_device("cpu"));
    EXPECT_TRUE(bytes_of(c.view_in(after, together)) == bytes_of(c.view_in(after, alone)));
  }
}

class UnknownType : public testing::TestWithParam<std::string> {};

TEST_P(UnknownType, IsNotTakenForAnother) {
  if (const std::string why = absence_of(GetParam()); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device(GetParam());
  const Tensor half = backend->allocate(DType::kF16, 8, 8);
  const Tensor stats = backend->allocate(DType::kF32, 8, 2);
  for (const ops::Op& op :
       {ops::Op(ops::Copy{half, half}),
        ops::Op(
            ops::Norm{.in = half, .weight = half.slice_rows(0, 1), .out = half, .stats = stats})}) {
    EXPECT_TRUE(refuses<Error>([&] { backend->run(op); }, {"fp16"}));
  }
}

INSTANTIATE_TEST_SUITE_P(, UnknownType, testing::Values("reference", "cpu", "cuda", "sycl"),
                         [](const auto& test) { return test.param; });

// The operations whose kernels depend on the GPU's generation or on its shared memory.
class OtherPaths : public testing::TestWithParam<std::tuple<CudaSettings, std::string>> {};

TEST_P(OtherPaths, MatchReference) {
  const auto& [settings, family] = GetParam();
  std::string absence;
  const auto backend = open_cuda_as(settings, absence);
  if (!backend) GTEST_SKIP() << absence;
  testing::internal::CaptureStderr();
  expect_conformance(*backend, family_named(family));
  const std::string notes = testing::internal::GetCapturedStderr();
  EXPECT_EQ(notes.find("wrong results"), std::string::npos) << notes;
}

std::string name_of_path(const testing::TestParamInfo<OtherPaths::ParamType>& test) {
  return std::get<0>(test.param).name() + "_" + std::get<1>(test.param);
}

INSTANTIATE_TEST_SUITE_P(Generations, OtherPaths,
                         testing::Combine(testing::Values(CudaSettings{80}, CudaSettings{89}),
                                          testing::Values("matmul", "fused_matmul", "fused_groups",
                                                          "attention", "paged_attention",
                                                          "linear_attention", "losses")),
                         name_of_path);
// The cases' sequences are too short to reach cuDNN otherwise.
INSTANTIATE_TEST_SUITE_P(Cudnn, OtherPaths,
                         testing::Combine(testing::Values(CudaSettings{80, true},
                                                          CudaSettings{90, true}),
                                          testing::Values("attention")),
                         name_of_path);

// The operation with the fault, and the family of cases that shows it.
class PlantedFault : public testing::TestWithParam<std::pair<const char*, const char*>> {};

// On sm_89, this also shows that the fast kernels fit in its shared memory and are tried.
TEST_P(PlantedFault, MakesAnUntestedGenerationFallBack) {
  const auto [operation, family] = GetParam();
  std::string absence;
  const auto backend = open_cuda_as({.sm = 89, .faulty = operation}, absence);
  if (!backend) GTEST_SKIP() << absence;
  testing::internal::CaptureStderr();
  expect_conformance(*backend, family_named(family), {DType::kBF16});
  EXPECT_NE(testing::internal::GetCapturedStderr().find("gives wrong results on this"),
            std::string::npos);
}

TEST_P(PlantedFault, ShowsWhereNothingIsChecked) {
  const auto [operation, family] = GetParam();
  std::string absence;
  const auto backend = open_cuda_as({.sm = 90, .faulty = operation}, absence);
  if (!backend) GTEST_SKIP() << absence;
  EXPECT_FALSE(disagreements(*backend, family_named(family), {DType::kBF16}).empty());
}

INSTANTIATE_TEST_SUITE_P(, PlantedFault,
                         testing::Values(std::pair("attention", "attention"),
                                         std::pair("attention_backward", "attention"),
                                         std::pair("paged_attention", "paged_attention"),
                                         std::pair("linear_attention", "linear_attention"),
                                         std::pair("linear_attention_backward", "linear_attention"),
                                         std::pair("packed_matmul", "packed"),
                                         std::pair("matmul", "matmul")),
                         [](const auto& test) { return std::string(test.param.first); });

class LargeTensors : public testing::TestWithParam<std::string> {};

// Only the last row is touched, so the host gives the rest no memory.
TEST_P(LargeTensors, OffsetsPassTwoToThe31) {
  if (const std::string why = absence_of(GetParam()); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device(GetParam());
  constexpr int32_t kRows = 14136;
  constexpr int64_t kCols = 151936;
  const Tensor table = backend->allocate(DType::kBF16, kRows, kCols);
  const Tensor row = backend->allocate(DType::kBF16, 1, kCols);
  const std::vector<int32_t> last = {kRows - 1};
  backend->run(ops::Fill{table.slice_rows(kRows - 1, 1), 3});
  backend->run(ops::GatherRows{table, backend->to_device(Tensor::borrow(last)), row});
  EXPECT_EQ(to_floats(backend->to_host(row)), std::vector<float>(kCols, 3));
}

INSTANTIATE_TEST_SUITE_P(, LargeTensors, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

class Routing : public testing::TestWithParam<std::string> {};

// Expert parallelism sizes its buffers by this, and a step that has blown up must still end.
TEST_P(Routing, NoExpertIsChosenTwice) {
  if (const std::string why = absence_of(GetParam()); !why.empty()) GTEST_SKIP() << why;
  const auto backend = open_device(GetParam());
  constexpr int64_t kExperts = 3;
  const auto integers = [&](int64_t count) { return backend->allocate(DType::kI32, 1, count); };
  const auto floats = [&] { return backend->allocate(DType::kF32, 1, kExperts); };
  for (const std::vector<float>& logits :
       {std::vector{NAN, NAN, NAN}, {NAN, 1, NAN}, {1, -HUGE_VALF, -HUGE_VALF}}) {
    const ops::Route route{.logits = backend->to_device(Tensor::borrow(logits)),
                           .probabilities = floats(),
                           .choices = integers(kExperts),
                           .weights = floats(),
                           .places = integers(kExperts),
                           .sources = integers(kExperts),
                           .groups = integers(kExperts + 1)};
    backend->run(route);
    const Tensor choices = backend->to_host(route.choices);
    EXPECT_EQ(std::set(choices.data<int32_t>(), choices.data<int32_t>() + kExperts),
              std::set({0, 1, 2}));
  }
}

INSTANTIATE_TEST_SUITE_P(, Routing, testing::Values("cpu", "cuda", "sycl"),
                         [](const auto& test) { return test.param; });

TEST(Cases, CoverEveryOperation) {
  std::set<size_t> seen;
  for (const CaseFamily& family : case_families()) {
    for (const Case& c : cases_of(family, {DType::kBF16})) {
      for (const ops::Op& op : c.ops) seen.insert(op.index());
    }
  }
  EXPECT_EQ(seen.size(), std::variant_size_v<ops::Op>);
}

struct Objective {
  double value = 0;
  double noise = 0;  // The root of the summed squares of its terms' fp32 roundings.
};

Objective objective_of(const Case& c, Backend& reference) {
  const std::vector<Tensor> after = c.run_on(reference);
  Objective sum;
  for (const auto& [value, gradient] : c.results) {
    const std::vector<float> values = to_floats(c.view_in(after, value));
    const std::vector<float> weights = to_floats(gradient);
    for (size_t i = 0; i < values.size(); ++i) {
      const double term = static_cast<double>(values[i]) * weights[i];
      sum.value += term;
      sum.noise = std::hypot(sum.noise, term * kFloatRounding);
    }
  }
  return sum;
}

// Along one random direction for each input. Richardson's combination of two central differences
// has an error far below the difference between the two, which therefore bounds it.
void expect_gradient_matches_differences(const Case& c, const Case::Pair& pair,
                                         Backend& reference) {
  constexpr float kStep = 0x1p-8F;
  const std::vector<float> start = to_floats(pair.value);
  const auto sign = [](size_t i) { return RandomKey{3}.uniform(i) < 0.5F ? -1.0F : 1.0F; };
  const auto moved_by = [&](float step) {
    std::vector<float> moved = start;
    for (size_t i = 0; i < moved.size(); ++i) moved[i] += step * sign(i);
    convert_on_host(Tensor::borrow(moved).reshape(pair.value.rows, pair.value.cols), pair.value);
    return objective_of(c, reference);
  };
  const double fine = (moved_by(kStep).value - moved_by(-kStep).value) / (2 * kStep);
  const double coarse = (moved_by(2 * kStep).value - moved_by(-2 * kStep).value) / (4 * kStep);
  const double noise = moved_by(0).noise / kStep;

  const std::vector<float> before = to_floats(pair.gradient);  // NaN, unless it is added to.
  const std::vector<float> after = to_floats(c.view_in(c.run_on(reference), pair.gradient));
  double slope = 0;
  for (size_t i = 0; i < after.size(); ++i) {
    slope += sign(i) * (after[i] - (std::isnan(before[i]) ? 0 : before[i]));
  }
  EXPECT_NEAR(slope, (4 * fine - coarse) / 3, std::abs(fine - coarse) + 8 * noise) << c.name;
}

TEST(Reference, GradientsMatchFiniteDifferences) {
  const auto reference = open_device("reference");
  for (const CaseFamily& family : case_families()) {
    SCOPED_TRACE(family.name);
    int checked = 0, too_large = 0;
    for (const Case& c : cases_of(family, {DType::kF32})) {
      for (const Case::Pair& pair : c.gradients) {
        if (c.results[0].value.size() > 10000 || pair.value.size() > 10000) {
          ++too_large;
          continue;
        }
        expect_gradient_matches_differences(c, pair, *reference);
        ++checked;
      }
    }
    EXPECT_GE(2 * checked, too_large) << "nearly all of its cases are too large to check";
  }
}

TEST(Fp8, TheScaleIsTheLeastStepAtWhichThePeakFits) {
  for (const auto& [type, largest, step] :
       {std::tuple(DType::kE4M3, 448.0F, 4.0F), {DType::kE5M2, 57344.0F, 256.0F}}) {
    for (const float scale : {0x1p-24F, 1.0F, 0x1p8F}) {
      EXPECT_EQ(ops::fp8_scale(largest * scale, type), scale);
      EXPECT_EQ(ops::fp8_scale(std::nextafter(largest * scale, INFINITY), type), scale * step);
    }
    EXPECT_EQ(ops::fp8_scale(0x1p-140F, type), 0x1p-120F);
    EXPECT_EQ(ops::fp8_scale(INFINITY, type), INFINITY);
  }
}

// Transformers divides a positive logit by the penalty, and multiplies a negative one.
TEST(Reference, EditsPenalizeBiasAndMaskLogits) {
  std::vector<float> logits = {3, -1, 2, -1.5F};
  const ops::LogitEdit edits[] = {{0, 0, 2, 0}, {0, 1, 2, 0.5F}};
  std::vector<int32_t> row = {0}, mask = {0b0111};
  open_device("reference")
      ->run(ops::EditLogits{4, Tensor::borrow(logits), Tensor::borrow(edits, DType::kI32, 2, 4),
                            Tensor::borrow(row), Tensor::borrow(mask)});
  EXPECT_EQ(logits, (std::vector<float>{1.5F, -1.5F, 2, -INFINITY}));
}

// Worked by hand. Expert 0 has the best score, but its group's two best have the lowest sum; the
// bias makes expert 5 the first choice, and stays out of its weight.
TEST(Reference, RoutingByGroupsChoosesWithTheBiasAndWeighsWithout) {
  std::vector<float> logits = {0.9F, 0.1F, 0.6F, 0.5F, 0.7F, 0.2F}, bias = {0, 0, 0, 0, 0, 0.6F};
  for (float& value : logits) value = std::log(value / (1 - value));
  const auto reference = open_device("reference");
  const auto integers = [&](int64_t count) { return reference->allocate(DType::kI32, 1, count); };
  const ops::Route route{.normalize = true,
                         .logits = Tensor::borrow(logits),
                         .probabilities = reference->allocate(DType::kF32, 1, 6),
                         .choices = integers(3),
                         .weights = reference->allocate(DType::kF32, 1, 3),
                         .places = integers(3),
                         .sources = integers(3),
                         .groups = integers(7),
                         .scoring = ops::Scoring::kSigmoid,
                         .scale = 3,
                         .bias = Tensor::borrow(bias),
                         .expert_groups = 3,
                         .chosen_groups = 2};
  reference->run(route);
  const int32_t* choices = route.choices.data<int32_t>();
  EXPECT_EQ(std::vector(choices, choices + 3), (std::vector{5, 4, 2}));
  const float expected[] = {0.4F, 1.4F, 1.2F};
  for (int j = 0; j < 3; ++j) EXPECT_NEAR(route.weights.data<float>()[j], expected[j], 1e-6);
}

// A gate of zero leaves a result of zero, as it seems, and yet its gradient depends on `up`.
TEST(GatedActivations, FindUpAgainFromTheirResult) {
  for (const char* device : {"reference", "cpu", "cuda", "sycl"}) {
    if (!absence_of(device).empty()) continue;
    for (const auto kind : {ops::Nonlinearity::kSilu, ops::Nonlinearity::kGeluTanh}) {
      Case c("", DType::kBF16);
      const Tensor saved = c.output(1, 16), ones = c.output(1, 8);
      const ops::Activation forward = activation_over(c, kind, saved, 2);
      c.ops = {ops::Fill{ones, 1},
               ops::Copy{c.floats({0, -0.0F, 1e-30F, -1e-30F, 1e-10F, -200, 200, 0, /* up */ 6, 6,
                                   6, 6, 6, 6, 6, 0}),
                         saved},
               forward, ops::ActivationBackward{kind, saved, ones, saved}};
      const std::vector<float> grad = to_floats(c.view_in(c.run_on(*open_device(device)), saved));
      const float expected[] = {3, 3, 3, 3, 3, 0, 6, 0, /* up */ 0, 0, 0, 0, 0, 0, 200, 0};
      // The result and the gradient are each rounded once.
      for (int i = 0; i < 16; ++i)
        EXPECT_NEAR(grad[i], expected[i], 1e-10 + 0x1p-7 * expected[i]) << device << ", " << i;
    }
  }
}

// As a token of no weight has, or one that the model is sure of.
TEST(Reference, ARowOfNoGradientGetsNoFactor) {
  Case c("", DType::kF32);
  const Tensor factors = c.floats({1, 1}).reshape(2, 1), multipliers = c.output(2, 1);
  c.ops = {ops::TargetUnits{c.floats({0, 0, 0x1p-20F, -0x1p-20F}).reshape(2, 2), c.integers({1, 1}),
                            factors, multipliers}};
  const std::vector<Tensor> after = c.run_on(*open_device("reference"));
  EXPECT_EQ(to_floats(c.view_in(after, factors)), (std::vector{0.0F, 0x1p-20F}));
  EXPECT_EQ(to_floats(c.view_in(after, multipliers)), (std::vector{0.0F, 0x1p20F}));
}

TEST(Reference, AnExpertOfNoWeightStillGivesThatWeightsGradient) {
  Case c("", DType::kF32);
  const Tensor places = c.integers({0}), weight = c.floats({0}), result = c.floats({2, 5});
  const Tensor grad = c.output(1, 2), dots = c.output(1, 1), grad_weight = c.output(1, 1);
  c.ops = {ops::Distribute{c.floats({3, -1}), places, grad, weight},
           ops::Matmul{.a = grad, .b = result, .out = dots},
           ops::RouterWeightsBackward{dots, places, weight, grad_weight}};
  EXPECT_EQ(to_floats(c.view_in(c.run_on(*open_device("reference")), grad_weight))[0], 3 * 2 - 5);
}

// Beyond a limit there is no gradient, and at it there is, as in torch.clamp.
TEST(Reference, TheClampedSwigluHasNoGradientBeyondItsLimits) {
  std::vector<float> in = {-9, 1, 7, 8, /* up */ 7, -8, -7, 2}, out = {1, 1, 1, 1}, grad(8);
  open_device("reference")
      ->run(ops::ActivationBackward{ops::Nonlinearity::kClampedSwiglu, Tensor::borrow(in),
                                    Tensor::borrow(out), Tensor::borrow(grad),
                                    Tensor::borrow(out)});
  const auto f = [](double g) { return g / (1 + std::exp(-1.702 * g)); };
  const auto slope = [&](double g) { return (f(g + 1e-5) - f(g - 1e-5)) / 2e-5; };
  const double results[] = {8 * f(-9), -6 * f(1), -6 * f(7), 3 * f(7)};
  const double gradients[] = {8 * slope(-9), -6 * slope(1), -6 * slope(7), 0, f(-9), 0, f(7), f(7)};
  for (int i = 0; i < 4; ++i) EXPECT_FLOAT_EQ(out[i], static_cast<float>(results[i])) << i;
  for (int i = 0; i < 8; ++i) EXPECT_FLOAT_EQ(grad[i], static_cast<float>(gradients[i])) << i;
}

// A quarter turn takes the pair (a, b) to (-b, a).
TEST(Reference, PartOfAHeadIsRotated) {
  const std::vector<float> angles = {0, 0, 1, 1};
  const std::vector<int32_t> zero = {0};
  for (const bool adjacent : {false, true}) {
    std::vector<float> head = {1, 2, 3, 4, 5, 6};
    open_device("reference")
        ->run(ops::Rope{.heads = {.query_heads = 1, .dim = 6},
                        .in = Tensor::borrow(head),
                        .out = Tensor::borrow(head),
                        .positions = Tensor::borrow(zero),
                        .angles = Tensor::borrow(angles),
                        .first_rotated = 1,
                        .adjacent_pairs = adjacent});
    EXPECT_EQ(head, adjacent ? (std::vector<float>{1, -3, 2, -5, 4, 6})
                             : (std::vector<float>{1, -4, -5, 2, 3, 6}));
  }
}

TEST(Signatures, AWrongShapeIsNamed) {
  const auto reference = open_device("reference");
  const ops::Matmul matmul{.a = reference->zeros(DType::kF32, 2, 3),
                           .b = reference->zeros(DType::kF32, 4, 5),
                           .out = reference->zeros(DType::kF32, 2, 4)};
  EXPECT_TRUE(refuses<Error>([&] { reference->run(matmul); },
                             {"matmul", "`b`", "fp32[4, 3]", "fp32[4, 5]"}));
}

}  // namespace
}  // namespace weft::test
