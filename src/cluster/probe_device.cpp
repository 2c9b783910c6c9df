// A device's rates are measured in real training steps of small synthetic models, so that kernels
// run with the shapes, cache contents and power limit of a real job.

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "backends/devices.h"
#include "backends/trace/ceilings.h"
#include "backends/trace/wrapper.h"
#include "cluster/planner.h"
#include "cluster/probe.h"
#include "core/log.h"
#include "core/median.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr double kLongestStep = 2.5;  // A slow device gets fewer tokens, or skips the model.
constexpr double kMeasuredSeconds = 0.5;

struct ProbeModel {
  const char* family;
  int64_t width, head_dim, seq, tokens;
  int64_t lora = 0, vocab = 32768, window = 0, experts = 16;
};
constexpr ProbeModel kProbeModels[] = {{"gpt2", 512, 64, 512, 32768},
                                       {"gpt2", 1024, 64, 1024, 32768},
                                       {"qwen2", 512, 64, 2048, 16384},
                                       {"qwen2", 1024, 64, 1024, 32768, 0, 131072},
                                       {"qwen2", 2048, 128, 1024, 16384},
                                       {"llama", 1024, 128, 512, 8192, 16},
                                       {"llama", 3072, 128, 2048, 8192, 16},
                                       {"llama", 5120, 128, 4096, 4096, 32},
                                       {"llama", 4096, 128, 8192, 8192},
                                       {"gpt2", 1024, 64, 128, 128},
                                       {"llama", 1024, 64, 128, 128, 16},
                                       {"qwen3_moe", 1024, 128, 2048, 8192},
                                       {"llama", 4096, 256, 2048, 4096, 16},
                                       {"llama", 4096, 512, 2048, 4096, 16},
                                       {"mistral", 2048, 256, 2048, 4096, 16, 32768, 512},
                                       {"qwen3_5_text", 2048, 256, 2048, 4096, 16},
                                       {"qwen3_moe", 4096, 128, 2048, 4096, 16, 32768, 0, 8}};

// A model that is scaled down for a slow device loses a layer and most of its vocabulary, so that
// it can keep more tokens. Matmuls with few rows would be slower than a real job's.
TrainerSettings settings_of(const ProbeModel& s, int64_t tokens, DType dtype) {
  const int64_t heads = s.width / s.head_dim;
  const bool whole = tokens == s.tokens;
  Json config = {{"model_type", s.family},
                 {"vocab_size", std::min<int64_t>((whole ? 16 : 8) * tokens, s.vocab)},
                 {"n_layer", whole ? 2 : 1},
                 {"n_embd", s.width},
                 {"n_head", heads},
                 {"n_positions", s.seq},
                 {"num_hidden_layers", whole ? 2 : 1},
                 {"hidden_size", s.width},
                 {"intermediate_size", 4 * s.width},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", ceil_div(heads, 4)},
                 {"head_dim", s.head_dim},
                 {"num_experts", s.experts},
                 {"num_experts_per_tok", 2},
                 {"moe_intermediate_size", s.width}};
  if (s.window > 0) config["sliding_window"] = s.window;
  const int64_t seq = std::min(s.seq, ceil_div(tokens, s.tokens > s.seq ? 2 : 1));
  return {.model = read_config(Settings(config, "a model of the probe's")),
          .lora = {.rank = s.lora, .alpha = 2.0 * s.lora},
          .dtype = dtype,
          .batch = tokens / seq,
          .row_tokens = seq};
}

std::span<const ProbeModel> models_to_time() {
  const std::span<const ProbeModel> all = kProbeModels;
  const char* count = std::getenv("WEFT_PROBE_MODELS");
  return count == nullptr
             ? all
             : all.first(std::clamp<int64_t>(std::strtol(count, nullptr, 10), 1, std::ssize(all)));
}

// Times each operation from the end of the one before, so that gaps between them count.
class Timer : public trace::Wrapper {
 public:
  using Wrapper::inner;
  using Wrapper::Wrapper;

  // Runs training steps for a while, and returns the times of each distinct operation.
  std::map<Work, std::vector<double>> time_steps(const TrainerSettings& settings) {
    const auto model =
        make_model(*this, Groups::alone(), settings, plan_memory(settings, {}, info()).arena);
    Trainer trainer(*model, settings);
    set_start_weights(model->weights, {}, 0);
    const auto repeat = [&](double duration) {
      marks_.clear();
      const Stopwatch watch;
      do {
        trainer.step(random_batches(settings, settings.batch, RandomKey().with(++steps_)), 1, 1e-5);
      } while (watch.seconds() < duration);
    };
    // The first step compiles kernels. A GPU then tunes them, and its clock settles.
    repeat(0);
    if (!info().kind().is_host) repeat(kMeasuredSeconds);
    repeat(kMeasuredSeconds);
    std::map<Work, std::vector<double>> times;
    for (size_t i = 1; i < marks_.size(); ++i) {
      times[marks_[i].first].push_back(marks_[i].second->seconds_since(*marks_[i - 1].second));
    }
    return times;
  }

 private:
  void observe(const ops::Op& op, const ops::Signature& /*signature*/) override {
    inner().execute(op);
    marks_.emplace_back(work_of(op), mark());
  }

  std::vector<std::pair<Work, std::unique_ptr<Mark>>> marks_;
  int64_t steps_ = 0;
};

template <class Task>
double median_seconds(int times, const Task& task) {
  std::vector<double> seconds;
  for (int i = 0; i < times; ++i) {
    const Stopwatch watch;
    task();
    seconds.push_back(watch.seconds());
  }
  return median(seconds);
}

void measure_copies(Backend& backend, Machine& machine) {
  const Tensor host = Tensor::on_host(DType::kF32, 4096, 4096),
               copy = Tensor::on_host(DType::kF32, 4096, 4096);
  std::memset(host.data(), 1, host.bytes());
  const Tensor device = backend.allocate(host.dtype, host.rows, host.cols);
  const auto upload = [&](const Tensor& from, const Tensor& to) {
    return median_seconds(5, [&] {
      backend.upload(from, to);
      backend.finish();
    });
  };
  const auto bytes = static_cast<double>(host.bytes());
  machine.pci = {.bandwidth = bytes / upload(host, device)};
  machine.membus = {.bandwidth = bytes / median_seconds(5, [&] { convert_on_host(host, copy); }),
                    .count = machine.sockets};
}

void raise_peaks(Backend& backend, DType dtype, DeviceModel& device) {
  const auto raise = [&](double& peak, DType of) {
    peak = std::max(peak, trace::measure_flops_per_s(backend, of));
  };
  raise(device.fp32, DType::kF32);
  raise(device.bf16, DType::kBF16);
  if (is_fp8(dtype) || (backend.info().has_fp8 && device.kind().has_fp8_units))
    raise(device.fp8, DType::kE4M3);
}

// Measures the host's time per operation, with a model so small that the device is always waiting.
double measure_dispatch(Backend& backend, DType dtype) {
  Setup tiny{settings_of({"llama", 64, 64, 16, 16}, 16, dtype)};
  tiny.settings.model.layers.resize(16, tiny.settings.model.layers[0]);
  const auto model = make_model(backend, Groups::alone(), tiny.settings,
                                plan_memory(tiny.settings, {}, backend.info()).arena);
  Trainer trainer(*model, tiny.settings);
  const std::vector<MicroBatch> micros = random_batches(tiny.settings, 1, {});
  const StepTrace trace = trace_step(tiny, 0, {});
  size_t events = trace.sweeps[0].before.size() + trace.after.size();
  for (const StepTrace::Events& pass : trace.sweeps[0].passes) events += pass.size();
  return median_seconds(9, [&] { trainer.step(micros, 1, 0); }) / static_cast<double>(events);
}

}  // namespace

void measure_device(const std::string& name, DType dtype, Machine& machine) {
  Timer timer(open_device(name));
  Backend& backend = timer.inner();
  DeviceModel& device = machine.device;
  device.bandwidth = trace::measure_bytes_per_s(backend);
  raise_peaks(backend, dtype, device);
  device.prefers_fp32 = backend.info().fastest == DType::kF32;
  device.fuses = backend.info().fuses;
  device.launch = 2e-6;
  device.ramp = 64;
  measure_copies(backend, machine);
  machine.software.dispatch = measure_dispatch(backend, dtype);

  ProgressLine progress;
  std::map<Work, std::vector<double>> times;
  for (const ProbeModel& model : models_to_time()) {
    for (int64_t tokens = model.tokens; tokens >= std::min<int64_t>(model.tokens, 512);
         tokens /= 2) {
      const Plan plan = predict({settings_of(model, tokens, dtype)}, machine);
      if (plan.time.seconds() > kLongestStep ||
          static_cast<double>(plan.memory.total()) > device.memory / 2)
        continue;
      progress.update(
          fmt::format("timing {} of width {} on {} tokens", model.family, model.width, tokens),
          true);
      times.merge(timer.time_steps(plan.setup.settings));
      break;
    }
  }
  // A shared CPU may have been busy during the first measurement, which would leave the peak too
  // low.
  if (device.kind().is_host) raise_peaks(backend, dtype, device);
  Work last{};
  for (const auto& [work, seconds] : times) {
    // One sample stands for all that differ only by a small argument, such as a bias.
    if (std::tie(work.name, work.dtype, work.shape) == std::tie(last.name, last.dtype, last.shape))
      continue;
    last = work;
    // The time of a shorter operation is mostly the overhead of the timer or the host.
    const double typical = median(seconds);
    if (typical > 5 * device.launch && work.amount > 1e6)
      device.measured.push_back(rate_of(work, typical, device));
  }
}

}  // namespace weft
