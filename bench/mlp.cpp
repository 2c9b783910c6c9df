// Times the matmuls of published models' MLPs and experts under LoRA, on 4,096 tokens. Each fused
// matmul stands beside the same operations run one after another, and the relative difference of
// their results.
//
//   bench_mlp [DEVICE]

#include <fmt/core.h>

#include <numeric>

#include "backends/devices.h"

namespace weft {
namespace {

using enum ops::MatmulForm;
using enum ops::Nonlinearity;

constexpr int64_t kTokens = 4096, kRank = 16;

struct MlpShape {
  const char* name;
  int64_t width, inner;
  ops::Nonlinearity kind;
  int64_t parts = 2;  // 1 where there is no gate.
  int64_t experts = 1, chosen = 1;
  bool bias = false;
};

constexpr MlpShape kShapes[] = {
    {"llama3.1-8b", 4096, 14336, kSilu},
    {"gemma4-default", 2304, 9216, kGeluTanh},
    {"gpt-oss-20b's experts", 2880, 2880, kClampedSwiglu, 2, 32, 4, true},
    {"Gemma 4's experts", 2816, 704, kGeluTanh, 2, 128, 8},
    {"Nemotron's experts", 2688, 1856, kRelu2, 1, 128, 6},
    {"Qwen3.5's experts", 2048, 512, kSilu, 2, 256, 8}};

class MatmulTimer {
 public:
  explicit MatmulTimer(const std::string& device) : backend_(open_device(device)) {}

  Tensor random(int64_t rows, int64_t cols, float stddev = 1, DType dtype = DType::kBF16) {
    Tensor tensor = backend_->allocate(dtype, rows, cols);
    backend_->run(ops::FillNormal{tensor, {++count_}, stddev, 0, cols});
    return tensor;
  }

  Tensor integers(const std::vector<int32_t>& values) {
    return backend_->to_device(Tensor::borrow(values));
  }

  // Each row goes to an expert at random.
  Tensor groups(int64_t rows, int64_t experts) {
    if (experts == 1) return {};
    std::vector<int32_t> starts(experts + 1);
    for (int64_t row = 0; row < rows; ++row) ++starts[1 + RandomKey().bits(row) % experts];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    return integers(starts);
  }

  double seconds(const std::vector<ops::Op>& operations) {
    // The untimed runs are for cuBLASLt's algorithms to take their turns.
    constexpr int kUntimed = 30, kTimed = 20;
    const auto run = [&](int times) {
      for (int i = 0; i < times; ++i) {
        for (const ops::Op& op : operations) backend_->run(op);
      }
    };
    run(kUntimed);
    backend_->finish();
    const auto start = backend_->mark();
    run(kTimed);
    const auto end = backend_->mark();
    backend_->finish();
    return end->seconds_since(*start) / kTimed;
  }

  void report(const char* model, const char* step, const ops::FusedMatmul& op) {
    std::vector<ops::Op> parts;
    const int no_launcher = 0;
    kernels::launch(no_launcher, op, [&](const auto& part) { parts.emplace_back(part); });
    const double flops = ops::FusedMatmul(op).signature().flops, fused = seconds({op});
    Tensor result = op.matmul.out;
    if (const auto* f = std::get_if<ops::Activation>(&op.epilogue)) result = f->out;
    if (const auto* b = std::get_if<ops::ActivationBackward>(&op.epilogue)) result = b->grad_in;
    const Tensor difference = backend_->allocate(DType::kF32, result.rows, result.cols);
    backend_->run(ops::Copy{result, difference});
    const double size = norm(difference), in_parts = seconds(parts);
    backend_->run(ops::Copy{result, difference, true, -1});
    fmt::print("| {} | {} | {:.0f} | {:.0f} | {:.0f} | {:.1e} |\n", model, step, 1e6 * fused,
               flops / fused / 1e12, flops / in_parts / 1e12, norm(difference) / size);
  }

  // For an operation that memory limits.
  void report_traffic(const char* model, const char* step, ops::Op op) {
    const double taken = seconds({op});
    fmt::print("| {} | {} | {:.0f} | {:.2f} TB/s | | |\n", model, step, 1e6 * taken,
               static_cast<double>(ops::signature_of(op).bytes()) / taken / 1e12);
  }

 private:
  double norm(const Tensor& values) {
    const Tensor squares = backend_->zeros(DType::kF32, 1, 1);
    backend_->run(ops::Sum{values.reshape(1, values.size()), squares, true});
    return std::sqrt(*backend_->to_host(squares).data<float>());
  }

  std::unique_ptr<Backend> backend_;
  uint64_t count_ = 0;
};

void time_mlp(MatmulTimer& t, const MlpShape& s) {
  const int64_t rows = kTokens * s.chosen, both = s.parts * s.inner;
  const auto weight = [&](int64_t outputs, int64_t inputs) {
    return t.random(s.experts * outputs, inputs, 0.02F);
  };
  const auto bias = [&](int64_t size) { return s.bias ? t.random(s.experts, size) : Tensor(); };
  const Tensor groups = t.groups(rows, s.experts), low_rank = t.random(rows, kRank);
  const Tensor x = t.random(rows, s.width), y = t.random(rows, s.width);
  const Tensor inner = t.random(rows, both), grad_inner = t.random(rows, both);
  const Tensor hidden = t.random(rows, s.inner);
  const Tensor up = weight(both, s.width), up_a = weight(kRank, s.width),
               up_b = weight(both, kRank);
  const Tensor down = weight(s.width, s.inner);
  const bool in_place = ops::result_replaces_up(s.kind, s.parts == 2);

  t.report(
      s.name, "up, activation",
      {{kABt, x, up, inner, bias(both), groups},
       low_rank,
       up_b,
       ops::Activation{s.kind, inner, in_place ? inner.slice_cols(s.inner, s.inner) : hidden}});
  t.report(s.name, "down",
           {{kABt, hidden, down, y, bias(s.width), groups}, low_rank, weight(s.width, kRank)});
  t.report(
      s.name, "down's and the activation's backward",
      {{kAB, x, down, hidden, {}, groups},
       low_rank,
       weight(kRank, s.inner),
       ops::ActivationBackward{s.kind, inner, hidden, grad_inner, in_place ? Tensor() : hidden},
       kAB});
  t.report(s.name, "up's backward",
           {{kAB, grad_inner, up, y, {}, groups}, low_rank, up_a, {}, kAB});
  if (!groups) return;
  const auto gradient_of = [&](const Tensor& w) {
    return t.random(w.rows, w.cols, 1, DType::kF32);
  };
  t.report_traffic(s.name, "LoRA's A", ops::Matmul{kABt, x, up_a, low_rank, {}, groups, 2});
  t.report_traffic(s.name, "B's backward", ops::Matmul{kAB, inner, up_b, low_rank, {}, groups, 2});
  t.report_traffic(s.name, "B's gradient",
                   ops::Matmul{kAtB, inner, low_rank, gradient_of(up_b), {}, groups, 1, true});
  t.report_traffic(s.name, "A's gradient",
                   ops::Matmul{kAtB, low_rank, x, gradient_of(up_a), {}, groups, 1, true});
  if (s.bias)
    t.report_traffic(s.name, "biases' gradient",
                     ops::ColumnSum{inner, gradient_of(bias(both)), groups});
}

// Four stacked modules, each with its adapter.
void time_deltanet_projection(MatmulTimer& t) {
  constexpr int64_t kInputs = 4096, kOutputs = 12352, kRanks = 4 * kRank;
  const Tensor x = t.random(kTokens, kInputs), y = t.random(kTokens, kOutputs);
  const Tensor weight = t.random(kOutputs, kInputs, 0.02F), low_rank = t.random(kTokens, kRanks);
  t.report("qwen3.5-9b", "DeltaNet's input",
           {{kABt, x, weight, y}, low_rank, t.random(kOutputs, kRanks)});
  t.report("qwen3.5-9b", "its backward",
           {{kAB, y, weight, x}, low_rank, t.random(kRanks, kInputs), {}, kAB});
}

void time_loss(MatmulTimer& t) {
  constexpr int64_t kRows = 2048, kVocab = 262144;
  const Tensor targets = t.integers(std::vector<int32_t>(kRows));
  ops::CrossEntropy loss{kVocab, t.random(kRows, kVocab), targets,
                         t.random(1, kRows, 1, DType::kF32), t.random(1, kRows, 1, DType::kF32)};
  t.report_traffic("gemma4-default", "loss without its cap", loss);
  loss.cap = 30;
  t.report_traffic("gemma4-default", "loss", loss);
}

}  // namespace
}  // namespace weft

int main(int argc, char** argv) try {
  weft::MatmulTimer timer(argc > 1 ? argv[1] : "cuda");
  fmt::print(
      "| Model | Step | µs | TFLOP/s | In parts | Difference |\n|---|---|---|---|---|---|\n");
  for (const weft::MlpShape& shape : weft::kShapes) weft::time_mlp(timer, shape);
  weft::time_deltanet_projection(timer);
  weft::time_loss(timer);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
