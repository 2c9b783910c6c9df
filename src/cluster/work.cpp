#include "cluster/work.h"

#include <algorithm>
#include <cmath>

#include "ops/traffic.h"

namespace weft {
namespace {

using Family = OperationFamily;

constexpr double kTile = 128;  // The side of the output tile that one compute unit works on.
// A matmul with few tiles splits a larger k than this (split-K).
constexpr double kMostDepth = 2048;
// The last wave of tiles leaves units idle. A library that chooses among tile sizes loses about
// this much of one wave.
constexpr double kIdleWave = 0.3;
constexpr double kLongRow = 16384;  // At which a device's efficiency in attention is given.

Work matmul_work(const ops::Matmul& op, double flops) {
  constexpr std::string_view kNames[][3] = {{"matmul_abt", "matmul_abt_add", "matmul_abt_groups"},
                                            {"matmul_ab", "matmul_ab_add", "matmul_ab_groups"},
                                            {"matmul_atb", "matmul_atb_add", "matmul_atb_groups"}};
  const double rows = std::ceil(static_cast<double>(op.a.rows) / op.group_count());
  const bool of_weights = op.form == ops::MatmulForm::kAtB;
  const auto cols = static_cast<double>(op.a.cols);
  return {kNames[static_cast<int>(op.form)][op.groups       ? 2
                                            : op.accumulate ? 1
                                                            : 0],
          op.a.dtype,
          {of_weights ? cols : rows, static_cast<double>(op.out.cols), of_weights ? rows : cols},
          flops,
          0,
          op.groups ? op.group_count() : 0};
}

Work fused_work(ops::FusedMatmul op, double flops) {
  Work work = matmul_work(op.matmul, flops);
  if (op.lora_a) work.epilogue_bytes = 2.0 * op.matmul.out.bytes();
  ops::visit_epilogue(op.epilogue, [&](auto& part) {
    work.epilogue_bytes += ops::bytes_without_room(part.signature());
  });
  // A shallow matmul waits for its epilogue, so it says little about one that has none.
  const std::string_view names[][2] = {
      {"matmul_adapted", work.name},
      {"matmul_activation", "matmul_activation_groups"},
      {"matmul_activation_backward", "matmul_activation_backward_groups"},
      {"matmul_fp8_activation"},
      {"matmul_fp8_activation_backward"}};
  work.name = names[op.epilogue.index()][op.matmul.groups ? 1 : 0];
  return work;
}

Work loss_work(ops::LogitLoss op, double flops) {
  Work work = matmul_work(op.matmul(), flops);
  work.name = "matmul_loss";
  work.epilogue_bytes = op.loss.signature().bytes();
  return work;
}

// Reading the codes, or decoding them once for each tile of rows. The instructions that a value
// takes were measured on an H100.
Work packed_work(const ops::PackedMatmul& op, const ops::Signature& signature) {
  constexpr double kTileRows = 32, kFlopsAValue = 22, kMoreForEachRow = 0.45;
  const ops::Matmul& matmul = op.fused.matmul;
  const auto used = static_cast<double>(std::min(matmul.a.rows, matmul.group_count()));
  const double share = used / static_cast<double>(matmul.group_count());
  const double rows = static_cast<double>(matmul.a.rows) / used;
  const double values = share * static_cast<double>(op.weight.rows * op.weight.cols);
  return {
      .name = signature.name,
      .dtype = matmul.a.dtype,
      .shape = {rows, static_cast<double>(matmul.out.cols), static_cast<double>(matmul.a.cols)},
      .amount = share * static_cast<double>(signature.bytes()),
      .decoding = values * (kFlopsAValue * std::ceil(rows / kTileRows) + kMoreForEachRow * rows)};
}

// Without a kernel for the whole, the gradient is read again for B's.
Work low_rank_work(const ops::LowRankBackward& op) {
  ops::Matmul matmul = op.gradient_of_low_rank();
  Work work = matmul_work(matmul, matmul.signature().flops);
  work.name = op.groups ? "matmul_low_rank_groups" : "matmul_low_rank";
  work.epilogue_bytes = static_cast<double>(op.grad_out.bytes());
  return work;
}

// Under a window, a query sees as many keys as it would on average in a sequence twice as long.
template <class Op>
Work attention_work(const Op& op, const ops::Signature& signature) {
  double length = std::round(static_cast<double>(op.q.rows) / op.sequences.count());
  if (op.heads.window > 0) length = std::min(length, 2.0 * op.heads.window);
  return {signature.name,
          op.q.dtype,
          {static_cast<double>(op.q.rows * op.heads.query_heads), length,
           static_cast<double>(op.heads.dim + op.heads.v_dim()) / 2},
          signature.flops};
}

Work linear_attention_work(const ops::Recurrence& in, const ops::Signature& signature) {
  return {signature.name,
          in.q.dtype,
          {static_cast<double>(in.q.rows * in.heads.value_heads),
           static_cast<double>(in.sequences.longest()), static_cast<double>(in.heads.value_dim)},
          signature.flops};
}

double matmul_rate(const Work& work, const DeviceModel& device) {
  const auto [m, n, k] = work.shape;
  const auto padded = [](double side) { return std::ceil(side / (kTile / 2)) * (kTile / 2); };
  const bool grouped = work.name.ends_with("groups"),
             of_weights = work.name.starts_with("matmul_atb");
  // The idle time, in multiplications. Groups share their waves, but each ends with a tile that is
  // half empty on average.
  double idle = kIdleWave * device.units * kTile * kTile * std::min(k, kMostDepth);
  if (grouped) idle = of_weights ? 0 : kTile / 2 * padded(n) * k;
  const double computing = 2 * (padded(m) * padded(n) * (k + device.ramp) + idle) /
                           (peak_flops(device, work.dtype) * device.matmul_efficiency);
  const double out = std::max<double>(size_of(work.dtype), of_weights ? 4 : 2);
  const bool adds = work.name.ends_with("add") || (grouped && of_weights);
  const double bytes = (m + n) * k * size_of(work.dtype) + m * n * out * (adds ? 2 : 1);
  return 2 * m * n * k / std::max(computing, bytes / (device.bandwidth * device.memory_efficiency));
}

// Causal attention wastes half of each tile on the diagonal, each row of tiles has a start-up cost,
// and small heads do more softmax per FLOP. A faster device needs longer sequences to amortize
// these: in measurements, the overhead falls with the square root of the length. Heads over
// 256 leave little room in shared memory for the backward's tiles.
double attention_rate(const Work& work, const DeviceModel& device, AttentionKernels kernels) {
  const auto [rows, length, dim] = work.shape;
  const bool portable = kernels == AttentionKernels::kPortable;
  const double best =
      peak_flops(device, work.dtype) *
      (portable ? device.portable_attention_efficiency : device.attention_efficiency);
  const double intensity = best / device.bandwidth;  // FLOPs for each byte.
  const double padded = std::ceil(dim / 32) * 32;
  const double crowding = dim > 256 && work.name.ends_with("backward") ? 0.5 : 1;
  const auto overhead = [&](double tokens) {
    return 1 + std::sqrt((kTile + 5 * intensity) / tokens);
  };
  return crowding * best * overhead(kLongRow) / overhead(length) * dim / padded *
         std::min(1.0, (kTile + intensity / 3) / kTile * padded / (padded + intensity / 3));
}

// All the scores, masked or not, are written, and then read and written by the softmax, by dropout
// and by the matmuls that follow.
double unfused_attention_seconds(const Work& work, const DeviceModel& device) {
  const auto [rows, length, dim] = work.shape;
  const bool backward = work.name.ends_with("backward");
  const double scores = rows * length;
  return (backward ? 4 : 2) * 2 * scores * dim /
             (peak_flops(device, work.dtype) * device.matmul_efficiency) +
         (backward ? 9.5 : 6.5) * scores * size_of(work.dtype) /
             (device.bandwidth * device.memory_efficiency);
}

// The shares of the peak that were measured on an H200, and on a core with AVX-512.
double linear_attention_rate(const Work& work, const DeviceModel& device) {
  const bool backward = work.name.ends_with("backward");
  if (device.kind().is_host) return (backward ? 0.06 : 0.12) * device.fp32;
  if (work.dtype != DType::kBF16 || !device.kind().chunks_linear_attention)
    return (backward ? 0.002 : 0.008) * device.fp32;
  return (backward ? 0.07 : 0.12) * device.bf16;
}

double modelled_rate(const Work& work, const DeviceModel& device, AttentionKernels kernels) {
  switch (work.family()) {
    case Family::kMatmul:
      return matmul_rate(work, device);
    case Family::kAttention:
      return attention_rate(work, device, kernels);
    case Family::kLinearAttention:
      return linear_attention_rate(work, device);
    default:
      return device.bandwidth * device.memory_efficiency;
  }
}

// The ratio of measured to modelled rates, averaged over the samples of the same operation with
// more weight for nearer shapes. Matmuls of other forms count too, as distant samples.
double correction(const Work& work, const DeviceModel& device) {
  double sum = 0, weights = 0;
  for (const MeasuredRate& sample : device.measured) {
    const Work other{sample.operation, work.dtype, sample.shape, 0};
    const bool same = other.name == work.name;
    if (sample.type != name_of(work.dtype) ||
        (!same && (work.family() != Family::kMatmul || other.family() != Family::kMatmul)))
      continue;
    double distance = same ? 0.01 : 16;  // Squared distance, in log2 of the sizes.
    for (size_t i = 0; i < 3; ++i)
      distance += std::pow(std::log2(work.shape[i] / other.shape[i]), 2);
    const double weight = 1 / (distance * distance);
    sum += weight * std::log(sample.rate / modelled_rate(other, device, AttentionKernels::kFused));
    weights += weight;
  }
  return weights > 0 ? std::exp(sum / weights) : 1;
}

// The time of a matmul's epilogue. Where weft fuses it, the matmul hides it, but for about half of
// one that rounds to fp8.
double epilogue_seconds(const Work& work, const DeviceModel& device, const Software& software) {
  const bool is_fused = device.fuses && software.memory_bound == 1 && work.dtype != DType::kF32;
  const double share = !is_fused                             ? software.memory_bound
                       : work.name.starts_with("matmul_fp8") ? 0.5
                                                             : 0;
  return share * work.epilogue_bytes / (device.bandwidth * device.memory_efficiency);
}

double slowdown(const Work& work, const Software& software) {
  switch (work.family()) {
    case Family::kMatmul:
      return (size_of(work.dtype) == 1 ? software.fp8_matmuls : software.matmuls) *
             (work.groups > 0 ? software.experts : 1);
    case Family::kAttention:
      return software.attention;
    default:
      return work.name == "adamw" ? 1 : software.memory_bound;  // Every trainer has a fused AdamW.
  }
}

}  // namespace

Work work_of(const ops::Op& op) {
  // Making a signature changes nothing.
  const ops::Signature signature = ops::signature_of(const_cast<ops::Op&>(op));
  if (const auto* matmul = std::get_if<ops::Matmul>(&op))
    return matmul_work(*matmul, signature.flops);
  if (const auto* fused = std::get_if<ops::FusedMatmul>(&op))
    return fused_work(*fused, signature.flops);
  if (const auto* loss = std::get_if<ops::LogitLoss>(&op)) return loss_work(*loss, signature.flops);
  if (const auto* packed = std::get_if<ops::PackedMatmul>(&op))
    return packed_work(*packed, signature);
  if (const auto* low_rank = std::get_if<ops::LowRankBackward>(&op))
    return low_rank_work(*low_rank);
  if (const auto* forward = std::get_if<ops::Attention>(&op))
    return attention_work(*forward, signature);
  if (const auto* backward = std::get_if<ops::AttentionBackward>(&op))
    return attention_work(*backward, signature);
  if (const auto* forward = std::get_if<ops::LinearAttention>(&op))
    return linear_attention_work(forward->in, signature);
  if (const auto* backward = std::get_if<ops::LinearAttentionBackward>(&op))
    return linear_attention_work(backward->in, signature);
  const auto bytes = static_cast<double>(ops::traffic_of(op, signature));
  const Tensor* largest = nullptr;
  for (const ops::Argument& argument : signature.arguments) {
    if (argument.name == "table" || argument.name == "angles") continue;
    if (largest == nullptr || argument.tensor->size() > largest->size()) largest = argument.tensor;
  }
  return {signature.name,
          largest->dtype,
          {static_cast<double>(largest->rows), static_cast<double>(largest->cols),
           std::max(1.0, std::round(bytes / largest->size()))},
          bytes};
}

double seconds_of(const Work& work, const DeviceModel& device, const Software& software) {
  const AttentionKernels kernels =
      work.family() == Family::kAttention ? software.attention_kernels : AttentionKernels::kFused;
  const double busy =
      kernels == AttentionKernels::kUnfused
          ? unfused_attention_seconds(work, device)
          : work.amount / modelled_rate(work, device, kernels) /
                (kernels == AttentionKernels::kFused ? correction(work, device) : 1);
  const double decoding = work.decoding > 0 ? work.decoding / device.fp32 : 0;
  return (device.launch + std::max(busy, decoding)) * slowdown(work, software) +
         epilogue_seconds(work, device, software);
}

MeasuredRate rate_of(const Work& work, double seconds, const DeviceModel& device) {
  const double busy =
      std::max(seconds - device.launch - epilogue_seconds(work, device, {}), seconds / 4);
  return {std::string(work.name), std::string(name_of(work.dtype)), work.shape, work.amount / busy};
}

double peak_flops(const DeviceModel& device, DType dtype) {
  return dtype == DType::kF32 ? device.fp32 : size_of(dtype) == 1 ? device.fp8 : device.bf16;
}

}  // namespace weft
