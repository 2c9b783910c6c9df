#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace weft {

constexpr int32_t kNoTarget = -1;

// A micro-batch of packed sequences, with no padding. Attention stops at their boundaries, and
// positions start again at 0.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;       // The token to predict at each position, or kNoTarget.
  std::vector<int32_t> starts = {0};  // Sequence i is [starts[i], starts[i + 1]).
  // The same for sides, each of which is a prompt with one reply, and consists of whole sequences.
  // A preference pair has two: chosen, then rejected.
  std::vector<int32_t> side_starts = {0};
  std::vector<bool> is_desirable;  // For each side of labelled replies.

  int64_t size() const { return std::ssize(tokens); }
  int64_t sequences() const { return std::ssize(starts) - 1; }
  int64_t sides() const { return std::ssize(side_starts) - 1; }
  int64_t supervised() const {
    int64_t count = 0;
    for (const int32_t target : targets) count += target != kNoTarget ? 1 : 0;
    return count;
  }

  // Adds a side of one sequence.
  void append_side(std::span<const int32_t> its_tokens, std::span<const int32_t> its_targets) {
    tokens.insert(tokens.end(), its_tokens.begin(), its_tokens.end());
    targets.insert(targets.end(), its_targets.begin(), its_targets.end());
    starts.push_back(static_cast<int32_t>(size()));
    side_starts.push_back(starts.back());
  }
};

}  // namespace weft
