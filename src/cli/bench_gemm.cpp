#include <algorithm>
#include <nlohmann/json.hpp>

#include "api/batch.h"
#include "cli/commands.h"
#include "core/error.h"
#include "core/median.h"
#include "core/random.h"
#include "core/units.h"

namespace weft::cli {
namespace {

using enum ops::Number;

constexpr std::pair<std::string_view, blas::Types> kTypes[] = {
    {"int8:int32", {kI8, kI32}},     {"int8:float", {kI8, kF32}}, {"half", {kF16, kF16}},
    {"half:float", {kF16, kF32}},    {"bf16", {kBF16, kBF16}},    {"bf16:float", {kBF16, kF32}},
    {"float", {kF32, kF32}},         {"double", {kF64, kF64}},    {"complex-float", {kC32, kC32}},
    {"complex-double", {kC64, kC64}}};

// Random values, since a processor draws less power on zeros, and so runs faster.
std::shared_ptr<void> random_matrices(blas::Device& device, blas::Types types, int64_t count) {
  std::shared_ptr<void> memory = device.allocate<std::byte>(count * size_of(types.in));
  ops::with_types({{}, types.in, types.out}, [&]<class Gemm>(const Gemm&) {
    using In = typename Gemm::In;
    std::vector<In> values(count);
    for (int64_t i = 0; i < count; ++i) {
      const float x = 2 * RandomKey().uniform(i) - 1;
      if constexpr (Gemm::kComplex) {
        values[i] = {x, 1 - x};
      } else {
        values[i] = static_cast<In>(sizeof(In) == 1 ? 127 * x : x);
      }
    }
    device.upload(values.data(), memory.get(), count * sizeof(In));
  });
  return memory;
}

// The seconds of one call, among many that are queued back to back.
double seconds_of(blas::Device& device, int64_t calls, const std::function<void()>& call) {
  device.finish();
  const Stopwatch watch;
  for (int64_t i = 0; i < calls; ++i) call();
  device.finish();
  return watch.seconds() / static_cast<double>(calls);
}

// The contenders take turns, so that a change in the clock rate affects them all equally.
std::vector<double> median_seconds(blas::Device& device,
                                   const std::vector<std::function<void()>>& contenders) {
  constexpr int kRounds = 7;
  std::vector<std::vector<double>> rounds(contenders.size());
  contenders[0]();
  const auto calls =
      static_cast<int64_t>(std::clamp(0.05 / seconds_of(device, 1, contenders[0]), 1.0, 1000.0));
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i)
      rounds[i].push_back(seconds_of(device, calls, contenders[i]));
  }
  std::vector<double> medians(rounds.size());
  std::ranges::transform(rounds, medians.begin(), median);
  return medians;
}

class BenchGemm : public Command {
 public:
  void declare(Options& options) override {
    options.add("--device", &device_, "auto, cpu, cuda or sycl, with an optional :N");
    options.add("--size", &size_, "m, n and k").within(1, 1 << 16);
    options.add("--batch", &batch_, "Matmuls in a call").within(1, 1 << 24);
    options.add("--types", &types_, "Such as float,bf16,int8:int32 (default: all)")
        .comma_separated();
    options.choice("--transb", &transposed_, {{"n", false}, {"t", true}},
                   "Whether B is transposed");
  }

  int run() override {
    std::string known;
    for (const auto& [name, types] : kTypes) known += fmt::format(" {}", name);
    for (const std::string& name : types_) {
      if (std::ranges::none_of(kTypes, [&](const auto& row) { return row.first == name; }))
        refuse("--types {}: choose among{}.", name, known);
    }
    blas::Device device(device_);
    const std::string& description = device.state().backend->info().description;
    std::string text = fmt::format("{} × {}³ on {}, in GFLOP/s\n{:<16}{:>12}{:>12}{:>8}", batch_,
                                   size_, description, "types", "gemm_batch", "vendor", "ratio");
    Json results = Json::array();
    for (const auto& [name, types] : kTypes) {
      if (!types_.empty() && std::ranges::count(types_, name) == 0) continue;
      const std::vector<double> seconds = measure(device, types);
      const double gflop =
          (types.complex() ? 8e-9 : 2e-9) * std::pow(size_, 3) * static_cast<double>(batch_);
      const bool both = seconds.size() > 1;
      results.push_back({{"types", name},
                         {"gflops", gflop / seconds[0]},
                         {"vendor_gflops", both ? Json(gflop / seconds[1]) : Json()}});
      text += fmt::format("\n{:<16}{:>12.1f}", name, gflop / seconds[0]);
      text += both ? fmt::format("{:>12.1f}{:>8.2f}", gflop / seconds[1], seconds[1] / seconds[0])
                   : fmt::format("{:>12}", "none");
    }
    print({{"device", description}, {"size", size_}, {"batch", batch_}, {"results", results}},
          text);
    return 0;
  }

 private:
  // gemm_batch's time, and that of the vendor's library if it has these types.
  std::vector<double> measure(blas::Device& device, blas::Types types) const {
    const int64_t n = size_, stride = n * n;
    const auto c = device.allocate<std::byte>(batch_ * stride * size_of(types.out));
    const auto a = random_matrices(device, types, batch_ * stride),
               b = random_matrices(device, types, batch_ * stride);
    const auto transb = transposed_ ? blas::Transpose::kTranspose : blas::Transpose::kNone;
    const blas::Batch batch{
        {.transb = transb, .m = n, .n = n, .k = n, .lda = n, .ldb = n, .ldc = n},
        batch_,
        {a.get(), stride},
        {b.get(), stride},
        {c.get(), stride}};
    ops::Gemm direct{{n,
                      n,
                      n,
                      batch_,
                      {a.get(), n, false, false, stride},
                      {b.get(), n, transposed_, false, stride},
                      {c.get(), n, false, false, stride}},
                     types.in,
                     types.out};
    direct.vendor_only = true;
    Backend& backend = *device.state().backend;
    std::vector<std::function<void()>> contenders = {
        [&] { blas::run(device, types, {&batch, 1}); }};
    if (backend.gemm(direct)) contenders.emplace_back([&] { backend.gemm(direct); });
    return median_seconds(device, contenders);
  }

  std::string device_ = "auto";
  int64_t size_ = 1024, batch_ = 1;
  std::vector<std::string> types_;
  bool transposed_ = true;
};

}  // namespace

std::unique_ptr<Command> bench_gemm_command() { return std::make_unique<BenchGemm>(); }

}  // namespace weft::cli
