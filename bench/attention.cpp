// Times bf16 attention on CUDA at the heads of real models, over 4,096 tokens. Beside the kernels
// that weft chooses, it times cuDNN's where cuDNN can do the job. A second table has the backward
// of whole micro-batches, with each of the kernels that Hopper has.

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

struct Rates {
  double forward, backward;
  bool cudnn_takes;

  std::string both() const { return fmt::format("{:.0f}, {:.0f}", forward, backward); }
};

Rates time_both_ways(Backend& backend, const ModelHeads& m, std::span<const int32_t> starts) {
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
  const double forward = teraflops(backend, f);
  const double backward = teraflops(
      backend, ops::AttentionBackward{heads, f.sequences, f.q, f.k, f.v, f.out, f.lse,
                                      random(tokens, f.out.cols), grads.slice_cols(0, q),
                                      grads.slice_cols(q, k), grads.slice_cols(q + k, v), f.sinks});
  return {forward, backward, cuda::cudnn_takes(f)};
}

std::unique_ptr<Backend> open_with(const char* short_attention, const char* one_pass) {
  setenv("WEFT_CUDA_SHORT_ATTENTION", short_attention, 1);
  setenv("WEFT_CUDA_ONE_PASS", one_pass, 1);
  return open_device("cuda");
}

void time_micro_batches(Backend& usual, Backend& cudnn) {
  struct MicroBatch {
    ModelHeads heads;
    std::vector<int32_t> lengths;
  };
  const auto rows = [](int count, int32_t length) { return std::vector<int32_t>(count, length); };
  std::vector<int32_t> documents(16);
  for (size_t i = 0; i < documents.size(); ++i)
    documents[i] = static_cast<int32_t>(200 + i * 577 % 1700);
  const MicroBatch batches[] = {{{"GPT-2, 64 × 1024", 12, 12, 64, 64}, rows(64, 1024)},
                                {{"Qwen2.5-0.5B, 32 × 1024", 14, 2, 64, 64}, rows(32, 1024)},
                                {{"Qwen2.5-1.5B, 16 × 1024", 12, 2, 128, 128}, rows(16, 1024)},
                                {{"Qwen3-0.6B, 2 × 1024", 16, 8, 128, 128}, rows(2, 1024)},
                                {{"Llama 3, 8 × 512", 32, 8, 128, 128}, rows(8, 512)},
                                {{"Llama 3, 2 × 2048", 32, 8, 128, 128}, rows(2, 2048)},
                                {{"Llama 3, 1 × 16384", 32, 8, 128, 128}, rows(1, 16384)},
                                {{"Llama 3, 16 of 200 to 1900", 32, 8, 128, 128}, documents}};
  const auto one_pass = open_with("1e9", "0"), two_passes = open_with("1e9", "1");
  fmt::print("\n| Backward of | Chosen | One pass | Two passes | cuDNN |\n");
  for (const auto& [heads, lengths] : batches) {
    std::vector<int32_t> starts = {0};
    for (const int32_t length : lengths) starts.push_back(starts.back() + length);
    fmt::print("| {} |", heads.name);
    for (Backend* backend : {&usual, one_pass.get(), two_passes.get(), &cudnn})
      fmt::print(" {:.0f} |", time_both_ways(*backend, heads, starts).backward);
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace weft

int main() try {
  using namespace weft;
  setlinebuf(stdout);
  const auto usual = open_device("cuda");
  const auto cudnn = open_with("0", "");
  fmt::print("TFLOP/s forward and backward, on {}\n", usual->info().description);
  fmt::print("| Heads of | 2 × 2048 | cuDNN alone | Packed | cuDNN alone |\n");
  for (const ModelHeads& model : kModels) {
    fmt::print("| {} |", model.name);
    for (const auto starts : {std::span<const int32_t>(kEvenStarts), {kPackedStarts}}) {
      const Rates chosen = time_both_ways(*usual, model, starts);
      fmt::print(" {} | {} |", chosen.both(),
                 chosen.cudnn_takes ? time_both_ways(*cudnn, model, starts).both() : "-");
    }
    fmt::print("\n");
  }
  time_micro_batches(*usual, *cudnn);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
