#include "backends/cuda/fast_paths.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "backends/cuda/attention_layouts.h"
#include "backends/cuda/fused_attention.h"
#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/thin/matmul.h"
#include "core/log.h"

namespace weft::cuda {
namespace {

// Makes the tensors of a small input. Two of these give the same values in the same order.
class SmallTensors {
 public:
  explicit SmallTensors(Device& on) : device(on) {}

  Tensor random(int64_t rows, int64_t cols, DType dtype = DType::kBF16) {
    Tensor tensor = room(dtype, rows, cols);
    dispatch(device, ops::FillNormal{tensor, {++count_}, 1, 0, cols});
    return tensor;
  }
  Tensor filled(int64_t rows, int64_t cols, float value) {
    Tensor tensor = room(DType::kF32, rows, cols);
    dispatch(device, ops::Fill{tensor, value});
    return tensor;
  }
  Tensor integers(std::span<const int32_t> values) {
    Tensor tensor = room(DType::kI32, 1, std::ssize(values));
    device.upload(Tensor::borrow(values), tensor);
    return tensor;
  }

  Device& device;

 private:
  Tensor room(DType dtype, int64_t rows, int64_t cols) {
    return Tensor::over(device.allocate_uncounted(rows * cols * size_of(dtype)), dtype, rows, cols);
  }

  uint64_t count_ = 0;
};

constexpr int32_t kEvenStarts[] = {0, 256, 512};
constexpr int32_t kUnevenStarts[] = {0, 77, 78, 278, 408};

ops::Heads for_small_input(ops::Heads heads, int64_t widest_window) {
  heads.window = std::min(heads.window, widest_window);
  heads.scale = 1 / std::sqrt(static_cast<float>(heads.dim));
  heads.cap = std::min(heads.cap, 2.0F);  // Low enough to bend these scores.
  return heads;
}

// Each small input keeps what decides which kernel runs: the heads, the mask, and the layout.
ops::Attention small_input(SmallTensors& make, const ops::Attention& op) {
  const ops::Heads heads = for_small_input(op.heads, 50);
  const auto starts =
      is_dense(op.sequences) ? std::span<const int32_t>(kEvenStarts) : kUnevenStarts;
  const int64_t tokens = starts.back(), q = heads.query_width(), k = heads.kv_width();
  const Tensor qkv = make.random(tokens, q + heads.cache_width());
  return {heads,
          {make.integers(starts), starts},
          qkv.slice_cols(0, q),
          qkv.slice_cols(q, k),
          qkv.slice_cols(q + k, heads.value_width()),
          make.random(tokens, heads.out_width()),
          op.lse ? make.random(tokens, heads.query_heads, DType::kF32) : Tensor(),
          op.sinks ? make.random(1, heads.query_heads) : Tensor()};
}

ops::AttentionBackward small_input(SmallTensors& make, const ops::AttentionBackward& op) {
  const ops::Attention f = small_input(
      make, ops::Attention{
                .heads = op.heads, .sequences = op.sequences, .lse = op.lse, .sinks = op.sinks});
  run_plain_kernel(make.device, f);
  const int64_t q = f.q.cols, k = f.k.cols;
  const Tensor grads = make.random(f.q.rows, q + k + f.v.cols);
  return {f.heads,
          f.sequences,
          f.q,
          f.k,
          f.v,
          f.out,
          f.lse,
          make.random(f.q.rows, f.out.cols),
          grads.slice_cols(0, q),
          grads.slice_cols(q, k),
          grads.slice_cols(q + k, f.v.cols),
          f.sinks};
}

// Two sequences decode, of which one is long enough to be split, and two have chunks of prompts.
ops::PagedAttention small_input(SmallTensors& make, const ops::PagedAttention& op) {
  constexpr int32_t kContext = 1200, kCached[] = {1100, 20, 0, 37};
  static constexpr int32_t kStarts[] = {0, 1, 2, 79, 219};
  std::vector<int32_t> table(std::size(kCached)), positions;
  int32_t pages = 0;
  for (size_t s = 0; s < std::size(kCached); ++s) {
    const int32_t end = kCached[s] + kStarts[s + 1] - kStarts[s];
    table[s] = static_cast<int32_t>(table.size());
    for (int32_t p = 0; p < end; p += ops::kPageTokens) table.push_back(pages++);
    for (int32_t p = kCached[s]; p < end; ++p) positions.push_back(p);
  }
  ops::Heads heads = for_small_input(op.heads, 1000);
  heads.scale *= 3;  // A few keys then stand out among so many, and the sums stay large.
  const int64_t tokens = std::ssize(positions);
  return {heads,
          {make.integers(kStarts), kStarts},
          make.random(tokens, heads.query_width()),
          make.random(tokens, heads.kv_width()),
          make.random(tokens, heads.value_width()),
          make.integers(positions),
          make.integers(table),
          make.random(int64_t{pages} * ops::kPageTokens, heads.cache_width()),
          make.random(tokens, heads.out_width()),
          op.sinks ? make.random(1, heads.query_heads) : Tensor(),
          kContext};
}

ops::Matmul small_input(SmallTensors& make, const ops::Matmul& op) {
  constexpr int64_t kGroups = std::size(kUnevenStarts) - 1, kRows = kUnevenStarts[kGroups];
  constexpr int64_t kWidth = 328;  // Enough to go round the ring of stages.
  const bool of_weights = op.form == ops::MatmulForm::kAtB;
  return {.form = op.form,
          .a = make.random(kRows, kWidth),
          .b = make.random(of_weights ? kRows : kGroups * kWidth, kWidth),
          .out = make.random(of_weights ? kGroups * kWidth : kRows, kWidth, op.out.dtype),
          .bias = of_weights ? Tensor() : make.random(kGroups, kWidth, op.out.dtype),
          .groups = make.integers(kUnevenStarts),
          .accumulate = true};
}

// Any bits are codes of four bits, or integers.
ops::PackedMatmul small_input(SmallTensors& make, const ops::PackedMatmul& op) {
  constexpr int64_t kWidth = 3904, kOutputs = 72;
  const int64_t block = std::min<int64_t>(op.weight.packing.block, 64);
  using Codes = ops::Packing::Codes;
  const Codes codes = op.weight.packing.codes == Codes::kFourBits ? Codes::kFourBits : Codes::kInt8;
  ops::PackedWeight weight{{block, codes}, kOutputs, kWidth, kWidth / block};
  for (const ops::Argument& part : weight.arguments()) {
    *part.tensor = Tensor::over(make.random(part.rows, part.cols, DType::kF32).memory, part.dtype,
                                part.rows, part.cols);
  }
  const int64_t rows = std::min<int64_t>(op.fused.matmul.a.rows, 40);
  return {{{.a = make.random(rows, kWidth), .out = make.random(rows, kOutputs)}}, weight};
}

// One key head is enough, since the others only add blocks.
ops::Recurrence small_input(SmallTensors& make, const ops::Recurrence& in) {
  ops::RecurrentHeads heads = in.heads;
  heads.value_heads = std::min<int64_t>(heads.group(), 9);
  heads.key_heads = 1;
  const std::span<const int32_t> starts = kUnevenStarts;
  std::vector<int32_t> positions;
  for (size_t s = 1; s < starts.size(); ++s) {
    for (int32_t t = starts[s - 1]; t < starts[s]; ++t) positions.push_back(t - starts[s - 1]);
  }
  const int64_t tokens = starts.back();
  return {heads,
          {make.integers(starts), starts},
          make.integers(positions),
          make.random(tokens, heads.key_width()),
          make.random(tokens, heads.key_width()),
          make.random(tokens, heads.value_width()),
          make.filled(tokens, heads.value_heads, -0.02F),
          make.filled(tokens, heads.value_heads, 0.5F)};
}

ops::LinearAttention small_input(SmallTensors& make, const ops::LinearAttention& op) {
  const ops::Recurrence in = small_input(make, op.in);
  return {in, make.random(in.v.rows, in.v.cols),
          make.filled(1, ops::LinearAttention::workspace_size(in.heads, in.v.rows), 0)};
}

ops::LinearAttentionBackward small_input(SmallTensors& make,
                                         const ops::LinearAttentionBackward& op) {
  const ops::Recurrence in = small_input(make, op.in);
  const auto like = [&](const Tensor& model) {
    return make.random(model.rows, model.cols, model.dtype);
  };
  return {in,
          like(in.v),
          like(in.q),
          like(in.k),
          like(in.v),
          like(in.log_decay),
          like(in.beta),
          make.filled(1, ops::LinearAttentionBackward::workspace_size(in.heads, in.v.rows), 0)};
}

template <class Op>
std::string describe_heads(const Op& op) {
  return fmt::format(
      "{} heads and {} KV heads of {}{}{}{}{}", op.heads.query_heads, op.heads.kv_heads,
      op.heads.dim,
      op.heads.v_dim() != op.heads.dim ? fmt::format(", values of {}", op.heads.v_dim()) : "",
      op.heads.window > 0 ? ", a sliding window" : "", op.heads.cap > 0 ? ", a soft cap" : "",
      op.sinks ? ", sinks" : "");
}

// Uses of a kernel that have the same description share one check.
template <class Op>
std::string describe_use(const Op& op) {
  const char* pass = std::is_same_v<Op, ops::AttentionBackward> ? "backward"
                     : op.lse                                   ? "forward"
                                                                : "inference";
  return fmt::format("{}, {} sequences, {}", pass, is_dense(op.sequences) ? "even" : "packed",
                     describe_heads(op));
}

std::string describe_use(const ops::PagedAttention& op) {
  return fmt::format("generation, {}", describe_heads(op));
}

std::string describe_use(const ops::Matmul& op) {
  constexpr const char* kForms[] = {"forward", "input's gradient", "weights' gradient"};
  return kForms[static_cast<int>(op.form)];
}

std::string describe_use(const ops::PackedMatmul& op) {
  const int64_t rows = op.fused.matmul.a.rows;
  return fmt::format("{} bits, {} rows", op.weight.packing.code_bytes(8),
                     rows > 8   ? "many"
                     : rows > 2 ? "a few"
                                : "one or two");
}

std::string describe_use(const char* pass, const ops::RecurrentHeads& heads) {
  return fmt::format("{} of {}, {} key heads of {} and {} value heads of {}", pass,
                     heads.delta_rule ? "gated DeltaNet" : "Mamba-2", heads.key_heads,
                     heads.key_dim, heads.value_heads, heads.value_dim);
}

std::string describe_use(const ops::LinearAttention& op) {
  return describe_use("forward", op.in.heads);
}

std::string describe_use(const ops::LinearAttentionBackward& op) {
  return describe_use("backward", op.in.heads);
}

// A kernel rounds its result to bf16, and may round three values on the way to it. Those errors
// scale with the tensor's largest value. A NaN agrees with nothing.
bool within_rounding(const std::vector<float>& fast, const std::vector<float>& plain) {
  constexpr float kRounding = 0x1p-8F;
  float largest = 0;
  for (const float value : plain) largest = std::max(largest, std::abs(value));
  return std::ranges::equal(fast, plain, [&](float x, float y) {
    return std::abs(x - y) <= kRounding * (3 * largest + 2 * std::abs(y));
  });
}

bool results_agree(Device& device, const ops::Signature& fast, const ops::Signature& plain) {
  return std::ranges::equal(fast.arguments, plain.arguments, [&](const auto& x, const auto& y) {
    return x.access == ops::Access::kRead || !*x.tensor || x.name == "workspace" ||
           within_rounding(to_floats(device.to_host(*x.tensor)),
                           to_floats(device.to_host(*y.tensor)));
  });
}

// Zeroes the middle row of the operation's last result.
void plant_fault(Device& device, const ops::Signature& signature) {
  const auto last =
      std::find_if(signature.arguments.rbegin(), signature.arguments.rend(), [](const auto& a) {
        return a.needed && (a.access == ops::kWrite || a.access == ops::kUpdate);
      });
  dispatch(device, ops::Fill{last->tensor->slice_rows(last->tensor->rows / 2, 1)});
}

// The length of the sequence that a token is in, on average.
double mean_length(const ops::Sequences& sequences) {
  double squares = 0;
  for (int64_t s = 0; s < sequences.count(); ++s) {
    const double length = sequences.host[s + 1] - sequences.host[s];
    squares += length * length;
  }
  return squares / sequences.host.back();
}

// Our kernel stays ahead for longer where cuDNN needs a padded copy of the batch, and for longest
// where it has the same instructions as cuDNN.
double usual_short_length(const Generation& generation) {
  if (generation.is_hopper()) return 4096;
  return generation.takes_ragged_attention() ? 384 : 1024;
}

constexpr const char* kOwnAttention = "weft's attention on tensor cores";

template <class Op>
bool run_cudnn(Device& device, const Op& op) {
  return device.fused_attention().run(op);
}

}  // namespace

FastPaths::FastPaths(Device& device)
    : device_(device), short_length_(usual_short_length(device.generation())) {
  const auto read = [](const char* name, double& number) {
    if (const char* text = std::getenv(name); text != nullptr && *text != '\0')
      number = std::strtod(text, nullptr);
  };
  read("WEFT_CUDA_SHORT_ATTENTION", short_length_);
  read("WEFT_CUDA_ONE_PASS", least_one_pass_efficiency_);
  if (const char* name = std::getenv("WEFT_CUDA_FAULT")) faulty_ = name;
}

template <class Op>
bool FastPaths::run(Kernel<Op> kernel, const Op& op) {
  if (!kernel.run(device_, op)) return false;
  if (faulty_.empty()) return true;
  Op copy = op;
  if (const ops::Signature signature = copy.signature(); signature.name == faulty_)
    plant_fault(device_, signature);
  return true;
}

template <class Op>
bool FastPaths::trusts(Kernel<Op> kernel, const Op& op) {
  if (device_.generation().is_tested()) return true;
  const auto [entry, is_new] =
      verdicts_.try_emplace(fmt::format("{} ({})", kernel.name, describe_use(op)), false);
  auto& [use, trusted] = *entry;
  if (!is_new) return trusted;

  SmallTensors first(device_), second(device_);
  Op fast = small_input(first, op), plain = small_input(second, op);
  if (!run(kernel, fast)) return false;
  run_plain_kernel(device_, plain);
  trusted = results_agree(device_, fast.signature(), plain.signature());
  if (!trusted) {
    note("{} gives wrong results on this {}, so a slower kernel takes over.", use,
         device_.info().description);
  }
  return trusted;
}

template <class Op>
bool FastPaths::attempt(Kernel<Op> kernel, const Op& op) {
  return trusts(kernel, op) && run(kernel, op);
}

template <class Op>
bool FastPaths::prefers_flash(const Op& op) const {
  constexpr bool kBackward = std::is_same_v<Op, ops::AttentionBackward>;
  const Generation& generation = device_.generation();
  const bool wide = std::max(op.heads.dim, op.heads.v_dim()) > 128;
  if (kBackward && wide && !generation.has_wide_attention_backward()) return true;
  if (short_length_ == 0) return false;
  if (has_narrow_window(op.heads)) return true;
  if (!is_dense(op.sequences)) return mean_length(op.sequences) <= short_length_;
  // Even rows are cuDNN's best case, but until they are long its backward is slowed by its
  // workspace.
  return kBackward && !wide && generation.is_hopper() && op.sequences.longest() <= 2048;
}

template <class Op>
void FastPaths::run_attention(const Op& op) {
  if (op.q.dtype == DType::kBF16) {
    const Kernel<Op> flash{kOwnAttention, run_flash_attention};
    const bool flash_first = prefers_flash(op);
    if (flash_first && attempt(flash, op)) return;
    // cuDNN's backward adds atomically.
    const bool must_repeat =
        std::is_same_v<Op, ops::AttentionBackward> && device_.is_deterministic();
    if (cudnn_takes(op) && !must_repeat && attempt<Op>({"cuDNN's attention", run_cudnn}, op))
      return;
    if (!flash_first && attempt(flash, op)) return;
  }
  run_plain_kernel(device_, op);
}

void FastPaths::attend(const ops::Attention& op) { run_attention(op); }

bool FastPaths::run_one_pass_if_efficient(Device& device, const ops::AttentionBackward& op) {
  return run_one_pass(device, op, device.fast_paths().least_one_pass_efficiency_);
}

void FastPaths::attend(const ops::AttentionBackward& op) {
  const bool may_be_own = op.q.dtype == DType::kBF16 && mean_length(op.sequences) <= short_length_;
  if (!may_be_own || !run<ops::AttentionBackward>({kOwnAttention, run_one_pass_if_efficient}, op))
    run_attention(op);
  if (op.grad_sinks) add_sink_gradients(device_, op);
}

void FastPaths::attend(const ops::PagedAttention& op) {
  if (op.q.dtype != DType::kBF16 ||
      !attempt<ops::PagedAttention>({kOwnAttention, run_flash_attention}, op))
    run_plain_kernel(device_, op);
}

void FastPaths::multiply_groups(const ops::Matmul& op) {
  if (op.a.dtype == DType::kBF16 &&
      attempt<ops::Matmul>({"the experts' matmul on tensor cores", run_tensor_core_kernel}, op))
    return;
  run_plain_kernel(device_, op);
}

void FastPaths::multiply_packed(const ops::PackedMatmul& op) {
  if (!op.suits_tiles() ||
      !attempt<ops::PackedMatmul>(
          {"the matmul of packed weights on tensor cores", thin::multiply_packed}, op))
    run_plain_kernel(device_, op);
}

bool FastPaths::multiply_thin(const ops::FusedMatmul& op) {
  if (!thin::is_possible(op)) return false;
  if (!thin::suits_warps(device_, op.matmul)) return hopper::multiply_thin(device_, op);
  const auto run_plain_matmul = [](Device& device, const ops::Matmul& plain) {
    thin::multiply_with_warps(device, {plain});
    return true;
  };
  // The check has groups, whose result is always bf16.
  if (!trusts<ops::Matmul>({"the matmul of a few rows", run_plain_matmul}, {.out = op.matmul.a}))
    return false;
  thin::multiply_with_warps(device_, op);
  return true;
}

template <class Op>
void FastPaths::run_linear_attention(const Op& op) {
  if (op.in.q.dtype != DType::kBF16 ||
      !attempt<Op>({"linear attention on tensor cores", run_chunked}, op))
    run_plain_kernel(device_, op);
}

// In generation, the sequences that decode go together, and each prompt's chunk goes alone.
void execute(Device& device, const ops::LinearAttention& op) {
  FastPaths& fast = device.fast_paths();
  if (!op.states) return fast.run_linear_attention(op);
  const int64_t singles = op.in.sequences.leading_singles();
  if (singles > 0 && !run_decode_step(device, op.part(0, singles)))
    fast.run_linear_attention(op.part(0, singles));
  for (int64_t s = singles; s < op.in.sequences.count(); ++s)
    fast.run_linear_attention(op.part(s, 1));
}

void execute(Device& device, const ops::LinearAttentionBackward& op) {
  device.fast_paths().run_linear_attention(op);
}

void execute(Device& device, const ops::Attention& op) { device.fast_paths().attend(op); }

void execute(Device& device, const ops::AttentionBackward& op) { device.fast_paths().attend(op); }

void execute(Device& device, const ops::PagedAttention& op) { device.fast_paths().attend(op); }

}  // namespace weft::cuda
