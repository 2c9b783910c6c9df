#pragma once

#include "backends/cuda/device.h"

namespace weft::cuda {

// Attention through cuDNN. Each run() returns false, having said so once, if cuDNN has no plan.
class FusedAttention {
 public:
  explicit FusedAttention(Device& device);
  ~FusedAttention();

  bool run(const ops::Attention& op);
  bool run(const ops::AttentionBackward& op);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Whether the sequences are rows of one round length. cuDNN then takes them as a dense batch, and
// log_sums is [sequences, heads, length]; otherwise it is [tokens, heads].
inline bool is_dense(const ops::Sequences& sequences) {
  const int64_t longest = sequences.longest();
  return longest % 64 == 0 && longest * sequences.count() == sequences.host.back();
}

// For cuDNN's ragged batches, padded with empty sequences to `count`: lengths is int32 [count], and
// offsets int64 [strides.size(), pitch], each row the sequences' starts times one stride.
struct RaggedTables {
  int64_t count, pitch;
  std::array<int64_t, 9> strides;
  int32_t* lengths;
  int64_t* offsets;
};
void fill_ragged_tables(Device& device, const ops::Sequences& sequences,
                        const RaggedTables& tables);

}  // namespace weft::cuda
