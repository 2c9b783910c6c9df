// Times bf16 attention on CUDA at the heads of real models, over 4,096 tokens. Beside the kernels
// that weft chooses, it times cuDNN's where cuDNN can do the job.

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>

#include "backends/cuda/attention_workspace.h"
#include "backends/devices.h"

namespace weft {
namespace {

struct ModelHeads {
  const char* name;
  int64_t query_heads, kv_heads, dim, value_dim, window = 0;
  float cap = 0;
  bool has_sinks = false;
};
constexpr ModelHeads kModels[] = {{"Llama 3", 32, 8, 128, 128},
                                  {"Qwen3.5", 16, 4, 256, 256},
                                  {"Gemma 4, window", 8, 4, 256, 256, 512},
                                  {"Gemma 4, full", 8, 4, 512, 512},
                                  {"Gemma 4, full, one KV head", 8, 1, 512, 512},
                                  {"Gemma 2 9B", 16, 8, 256, 256, 4096, 50},
                                  {"Gemma 2 27B", 32, 16, 128, 128, 4096, 50},
                                  {"gpt-oss, window", 64, 8, 64, 64, 128, 0, true},
                                  {"gpt-oss, full", 64, 8, 64, 64, 0, 0, true},
                                  {"DeepSeek", 16, 16, 192, 128},
                                  {"GLM-4.7-Flash", 20, 20, 256, 256},
                                  {"Phi-3", 32, 32, 96, 96}};

constexpr int32_t kEvenStarts[] = {0, 2048, 4096};
constexpr int32_t kPackedStarts[] = {0, 1500, 1560, 2260, 2600, 3700, 3830, 4096};

template <class Op>
double teraflops(Backend& backend, Op op) {
  constexpr int kRuns = 20;
  backend.run(op);
  // These keep the GPU busy until the host has queued all the runs.
  const Tensor large = backend.allocate(DType::kF32, 16384, 16384);
  for (int i = 0; i < 8; ++i) backend.run(ops::Fill{large});
  const auto start = backend.mark();
  for (int i = 0; i < kRuns; ++i) backend.run(op);
  const auto end = backend.mark();
  backend.finish();
  return kRuns * op.signature().flops / end->seconds_since(*start) / 1e12;
}

std::string time_both_ways(Backend& backend, const ModelHeads& m, std::span<const int32_t> starts,
                           bool for_cudnn) {
  const ops::Heads heads{
      m.query_heads, m.kv_heads, m.dim, m.window, 1 / std::sqrt(static_cast<float>(m.dim)),
      m.cap,         m.value_dim};
  uint64_t seed = 0;
  const auto random = [&](int64_t rows, int64_t cols) {
    Tensor tensor = backend.allocate(DType::kBF16, rows, cols);
    backend.run(ops::FillNormal{tensor, {++seed}, 1, 0, cols});
    return tensor;
  };
  const int64_t tokens = starts.back(), q = heads.query_width(), k = heads.kv_width(),
                v = heads.value_width();
  const Tensor in = random(tokens, q + k + v), grads = random(tokens, q + k + v);
  const ops::Attention f{heads,
                         {backend.to_device(Tensor::borrow(starts)), starts},
                         in.slice_cols(0, q),
                         in.slice_cols(q, k),
                         in.slice_cols(q + k, v),
                         random(tokens, heads.out_width()),
                         backend.allocate(DType::kF32, tokens, m.query_heads),
                         m.has_sinks ? random(1, m.query_heads) : Tensor()};
  if (for_cudnn && !cuda::cudnn_takes(f)) return "-";
  const double forward = teraflops(backend, f);
  const double backward = teraflops(
      backend, ops::AttentionBackward{heads, f.sequences, f.q, f.k, f.v, f.out, f.lse,
                                      random(tokens, f.out.cols), grads.slice_cols(0, q),
                                      grads.slice_cols(q, k), grads.slice_cols(q + k, v), f.sinks});
  return fmt::format("{:.0f}, {:.0f}", forward, backward);
}

}  // namespace
}  // namespace weft

int main() try {
  using namespace weft;
  const auto usual = open_device("cuda");
  setenv("WEFT_CUDA_SHORT_ATTENTION", "0", 1);
  const auto cudnn = open_device("cuda");
  fmt::print("TFLOP/s forward and backward, on {}\n", usual->info().description);
  fmt::print("| Heads of | 2 × 2048 | cuDNN alone | Packed | cuDNN alone |\n");
  for (const ModelHeads& model : kModels) {
    fmt::print("| {} |", model.name);
    for (const auto starts : {std::span<const int32_t>(kEvenStarts), {kPackedStarts}}) {
      fmt::print(" {} |", time_both_ways(*usual, model, starts, false));
      fmt::print(" {} |", time_both_ways(*cudnn, model, starts, true));
    }
    fmt::print("\n");
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
