// Weft's side of delta_rule.py. It reads the inputs' bytes from stdin. To stdout it writes the
// results' bytes, and then the seconds of the forward and of the backward as two floats.
//
//   bench_delta_rule DEVICE RULE KEY_HEADS VALUE_HEADS KEY_DIM VALUE_DIM LENGTH...

#include <iostream>

#include "backends/devices.h"
#include "core/error.h"
#include "core/median.h"

namespace weft {
namespace {

// The median of seven runs of calls queued back to back.
float seconds_of(Backend& backend, const ops::Op& op) {
  constexpr int kCalls = 10;
  std::vector<double> seconds;
  for (int run = 0; run < 7; ++run) {
    backend.run(op);
    const auto start = backend.mark();
    for (int call = 0; call < kCalls; ++call) backend.run(op);
    seconds.push_back(backend.mark()->seconds_since(*start) / kCalls);
  }
  return static_cast<float>(median(seconds));
}

void write_bytes(const Tensor& host) { std::cout.write(host.data<char>(), host.bytes()); }

void run_benchmark(const std::vector<std::string>& words) {
  if (words.size() < 7) refuse("bench/delta_rule.py runs this program.");
  const auto backend = open_device(words[0]);
  const ops::RecurrentHeads heads{std::stol(words[2]), std::stol(words[3]), std::stol(words[4]),
                                  std::stol(words[5]), words[1] == "delta"};
  std::vector<int32_t> starts = {0}, positions;
  for (size_t i = 6; i < words.size(); ++i) {
    for (int32_t t = 0; t < std::stoi(words[i]); ++t) positions.push_back(t);
    starts.push_back(static_cast<int32_t>(positions.size()));
  }
  const int64_t tokens = starts.back();
  const auto read = [&](DType dtype, int64_t cols) {
    const Tensor host = Tensor::on_host(dtype, tokens, cols);
    if (!std::cin.read(host.data<char>(), host.bytes())) refuse("the input is too short.");
    return backend->to_device(host);
  };
  const auto like = [&](const Tensor& x) { return backend->allocate(x.dtype, x.rows, x.cols); };
  const auto floats = [&](int64_t count) { return backend->allocate(DType::kF32, 1, count); };

  const ops::Recurrence in{heads,
                           {backend->to_device(Tensor::borrow(starts)), starts},
                           backend->to_device(Tensor::borrow(positions)),
                           read(DType::kBF16, heads.key_width()),
                           read(DType::kBF16, heads.key_width()),
                           read(DType::kBF16, heads.value_width()),
                           read(DType::kF32, heads.value_heads),
                           read(DType::kF32, heads.value_heads)};
  const ops::LinearAttention forward{in, like(in.v),
                                     floats(ops::LinearAttention::workspace_size(heads, tokens))};
  const ops::LinearAttentionBackward backward{
      in,
      read(DType::kBF16, heads.value_width()),
      like(in.q),
      like(in.k),
      like(in.v),
      like(in.log_decay),
      like(in.beta),
      floats(ops::LinearAttentionBackward::workspace_size(heads, tokens))};
  const std::vector<float> seconds = {seconds_of(*backend, forward),
                                      seconds_of(*backend, backward)};
  for (const Tensor& result : {forward.out, backward.grad_q, backward.grad_k, backward.grad_v,
                               backward.grad_log_decay, backward.grad_beta})
    write_bytes(backend->to_host(result));
  write_bytes(Tensor::borrow(seconds));
}

}  // namespace
}  // namespace weft

int main(int count, char** words) {
  try {
    weft::run_benchmark({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
