#pragma once

#include <map>

#include "backends/cuda/device.h"

namespace weft::cuda {

// Runs the operations that have both a fast kernel and a plain one. On a generation of GPU that
// weft has never been tested on, the first use of a fast kernel runs both on a small input. If they
// differ, a slower kernel takes over, with a note.
class FastPaths {
 public:
  explicit FastPaths(Device& device);

  void attend(const ops::Attention& op);
  void attend(const ops::AttentionBackward& op);
  void attend(const ops::PagedAttention& op);
  void multiply_groups(const ops::Matmul& op);
  // False, with nothing done, unless the matmul is a thin one. See thin/matmul.h.
  bool multiply_thin(const ops::FusedMatmul& op);
  void multiply_packed(const ops::PackedMatmul& op);
  template <class Op>
  void run_linear_attention(const Op& op);

 private:
  template <class Op>
  struct Kernel {
    const char* name;
    bool (*run)(Device& device, const Op& op);
  };

  template <class Op>
  bool prefers_flash(const Op& op) const;  // To cuDNN.
  template <class Op>
  void run_attention(const Op& op);
  static bool run_one_pass_if_efficient(Device& device, const ops::AttentionBackward& op);
  // False if the kernel is not to be trusted, or can't do the job.
  template <class Op>
  bool attempt(Kernel<Op> kernel, const Op& op);
  template <class Op>
  bool trusts(Kernel<Op> kernel, const Op& op);
  template <class Op>
  bool run(Kernel<Op> kernel, const Op& op);

  Device& device_;
  std::map<std::string, bool> verdicts_;
  // Up to this mean length of a packed token's sequence, our attention beats cuDNN's.
  double short_length_;
  // Below this, the two passes were measured to be faster.
  double least_one_pass_efficiency_ = 0.75;
  // For the tests, from WEFT_CUDA_FAULT: the operation whose fast kernel is to get a row wrong.
  std::string faulty_;
};

// The plain kernels take everything. The fast ones take bf16, and return false if they can't
// do the job.
void run_plain_kernel(Device& device, const ops::Attention& op);
void run_plain_kernel(Device& device, const ops::AttentionBackward& op);
void run_plain_kernel(Device& device, const ops::PagedAttention& op);
void run_plain_kernel(Device& device, const ops::Matmul& op);
void run_plain_kernel(Device& device, const ops::PackedMatmul& op);
bool run_flash_attention(Device& device, const ops::Attention& op);
bool run_flash_attention(Device& device, const ops::AttentionBackward& op);
bool run_flash_attention(Device& device, const ops::PagedAttention& op);
// Hopper's, if at least that share of its time would be useful.
bool run_one_pass(Device& device, const ops::AttentionBackward& op, double least_efficiency);
// The rest of the backward needs no change for sinks, since lse has them.
void add_sink_gradients(Device& device, const ops::AttentionBackward& op);
bool run_tensor_core_kernel(Device& device, const ops::Matmul& op);

void run_plain_kernel(Device& device, const ops::LinearAttention& op);
void run_plain_kernel(Device& device, const ops::LinearAttentionBackward& op);
bool run_chunked(Device& device, const ops::LinearAttention& op);
bool run_chunked(Device& device, const ops::LinearAttentionBackward& op);
bool run_decode_step(Device& device, const ops::LinearAttention& op);  // In fp32 too.

}  // namespace weft::cuda
