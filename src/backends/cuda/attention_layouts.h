#pragma once

// The layouts in which cuDNN takes a batch of sequences, and the kernels that prepare them.

#include "backends/cuda/attention_workspace.h"
#include "backends/cuda/device.h"

namespace weft::cuda {

// Whether the sequences are rows of one round length. cuDNN then takes them as a dense batch, and
// lse is [sequences, heads, length]; otherwise it is [tokens, heads].
inline bool is_dense(const ops::Sequences& sequences) {
  const int64_t longest = sequences.longest();
  return longest % 64 == 0 && longest * sequences.count() == sequences.host.back();
}

// A value for each token and query head, laid out as lse is.
struct Statistics {
  Statistics(float* values, const ops::Heads& of, const ops::Sequences& sequences)
      : data(values),
        heads(static_cast<int>(of.query_heads)),
        length(is_dense(sequences) ? static_cast<int>(sequences.longest()) : 1) {}

  WEFT_SCALAR float& operator()(int token, int head) const {
    return data[(int64_t{token / length} * heads + head) * length + token % length];
  }

  float* data;
  int heads, length;
};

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

// Some of the packed sequences, each padded with zeros to `length` rows. Of the `count` places, the
// last ones may be empty.
struct PaddedBatch {
  static constexpr int64_t kMostSequences = kLeastBatchTokens / kLeastPaddedLength;

  int32_t count, length;
  std::array<int32_t, kMostSequences> starts, lengths;
};

// Puts sequences of like lengths together, so that there is little padding.
std::vector<PaddedBatch> padded_batches(const ops::Sequences& sequences);

// Writes the lengths that cuDNN reads: int32 [count].
void fill_padded_lengths(Device& device, const PaddedBatch& batch, int32_t* lengths);

// Copy between packed rows and a batch's [count * length, cols]. An fp32 tensor is a logsumexp,
// which a padded batch holds as [count, heads, length].
void pad(Device& device, const PaddedBatch& batch, const Tensor& packed, const Tensor& padded);
void unpad(Device& device, const PaddedBatch& batch, const Tensor& padded, const Tensor& packed);

}  // namespace weft::cuda
