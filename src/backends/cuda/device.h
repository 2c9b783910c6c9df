#pragma once

#include <array>
#include <span>
#include <vector>

#include "backends/cuda/generation.h"
#include "backends/cuda/runtime.h"
#include "ops/backend.h"

namespace weft::cuda {

class Blas;
class FastPaths;
class FusedAttention;
class GemmBatch;

// One GPU, with one stream for its operations.
class Device : public Backend {
 public:
  explicit Device(int index);
  ~Device() override;

  const DeviceInfo& info() const override { return info_; }
  void execute(const ops::Op& op) override;
  bool gemm(const ops::Gemm& gemm) override;
  Memory allocate_uncounted(int64_t bytes) override;
  void upload(const Tensor& host, const Tensor& device) override;
  void download(const Tensor& device, const Tensor& host) override;
  Memory pin_uncounted(int64_t bytes) override;
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                        Toward toward) override;
  void finish() override;
  void make_deterministic() override { info_.repeats = true; }
  void* native_queue() override { return stream(); }
  std::unique_ptr<Mark> mark() override;
  std::function<void()> repeatable(std::function<void()> work) override;
  void enter(std::string_view name) override;
  void leave() override;

  cudaStream_t stream() const { return stream_.get(); }
  const Generation& generation() const { return generation_; }
  int multiprocessors() const { return multiprocessors_; }
  // Whether kernels can start early, and in clusters. See dependent_launch.cuh.
  bool has_sm90_launches() const { return has_sm90_launches_; }
  bool is_deterministic() const { return info_.repeats; }
  bool capturing() const { return capturing_; }
  // Whether no earlier kernel that may still be running writes to the tensor. That is known only
  // within a graph, which starts when all work before it has ended.
  bool is_settled(const Tensor& tensor) const;
  Blas& blas() { return *blas_; }
  FastPaths& fast_paths() { return *fast_paths_; }
  FusedAttention& fused_attention() { return *fused_attention_; }

  // Scratch memory for the current operation. It moves whenever it grows.
  std::byte* workspace(int64_t bytes) { return grown(workspace_, bytes); }
  // The same for with_totals(), whose kernels may use the workspace too.
  std::byte* room_for_totals(int64_t bytes) { return grown(totals_, bytes); }
  // kCounters zeros, at which blocks count their arrivals. A kernel leaves them at zero again.
  static constexpr int kCounters = 1 << 16;
  unsigned* counters() const { return reinterpret_cast<unsigned*>(counters_.get()); }

 private:
  // Pinned memory through which transfers pass, so that an upload needn't wait for the stream.
  struct Stage {
    Owned<void*, cudaFreeHost> memory;
    Event emptied;
  };
  struct Scratch {
    Memory memory;
    int64_t bytes = 0;
  };
  using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  std::byte* grown(Scratch& scratch, int64_t bytes);
  void next_stage();
  Graph capture(const std::function<void()>& work);
  // CUDA's current device belongs to the thread, and others may change it, so each entry sets it.
  void make_current() const;

  int index_;
  DeviceInfo info_;
  Generation generation_;
  int multiprocessors_ = 0;
  bool has_sm90_launches_ = false;
  Stream stream_;
  std::array<Stream, 2> copy_streams_;  // For each Toward, since the bus carries both at once.
  std::array<Stage, 2> stages_;         // The first is being filled.
  int64_t staged_ = 0;
  Scratch workspace_, totals_;
  int64_t scratch_moves_ = 0;
  Memory counters_;
  bool capturing_ = false;
  std::vector<std::span<const std::byte>> captured_writes_;  // By the operations so far.
  std::unique_ptr<Blas> blas_;
  std::unique_ptr<FastPaths> fast_paths_;
  std::unique_ptr<FusedAttention> fused_attention_;
  std::unique_ptr<GemmBatch> gemm_batch_;  // Made on first use.
};

// The generation that the current device's kernels were compiled for. The driver may have
// translated them from an earlier one than its own.
int compiled_sm();

// Runs an operation's override below, or else its portable kernel. See ops/dispatch.h.
void dispatch(Device& device, const ops::Op& op);

void execute(Device& device, const ops::Matmul& op);
bool execute(Device& device, const ops::FusedMatmul& op);
void execute(Device& device, const ops::PackedMatmul& op);
bool execute(Device& device, const ops::LowRankBackward& op);
bool execute(Device& device, const ops::LogitLoss& op);
void execute(Device& device, const ops::Quantize& op);
bool execute(Device& device, const ops::Fp8Activation& op);
bool execute(Device& device, const ops::Fp8ActivationBackward& op);
bool execute(Device& device, const ops::Unpack& op);
void execute(Device& device, const ops::Attention& op);
void execute(Device& device, const ops::AttentionBackward& op);
void execute(Device& device, const ops::PagedAttention& op);
void execute(Device& device, const ops::LinearAttention& op);
void execute(Device& device, const ops::LinearAttentionBackward& op);
bool execute(Device& device, const ops::Norm& op);
bool execute(Device& device, const ops::NormBackward& op);
bool execute(Device& device, const ops::GroupNorm& op);
bool execute(Device& device, const ops::GroupNormBackward& op);
bool execute(Device& device, const ops::Convolve& op);
bool execute(Device& device, const ops::ConvolveBackward& op);
bool execute(Device& device, const ops::Activation& op);
bool execute(Device& device, const ops::ActivationBackward& op);
bool execute(Device& device, const ops::Rope& op);
bool execute(Device& device, const ops::RopeBackward& op);
void execute(Device& device, const ops::ShardLoss& op);
void execute(Device& device, const ops::CrossEntropy& op);
bool execute(Device& device, const ops::ScatterRows& op);
bool execute(Device& device, const ops::Sample& op);
bool execute(Device& device, const ops::LogProbabilities& op);
bool execute(Device& device, const ops::AdamW& op);

}  // namespace weft::cuda
