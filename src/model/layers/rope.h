#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// Rotary position embedding of heads that lie side by side, with an optional RMSNorm of each head
// before it. `config` may have too few features for a whole head.
class Rope {
 public:
  // `heads` are this rank's: the queries', and then any keys'.
  Rope(const Builder& builder, const RopeConfig& config, const ops::Heads& heads,
       int64_t first_rotated = 0);
  // Without a `k_name`, all the heads have the first norm.
  void add_norms(const Builder& builder, const NormSpec& spec, const std::string& q_name,
                 const std::string& k_name = "");

  // Without norms it overwrites x, so nothing else may read that.
  Var operator()(const Var& x) const;

 private:
  ops::Heads heads_;
  int64_t table_, first_rotated_;
  bool adjacent_pairs_;
  NormSpec norm_;
  const Parameter* q_norm_ = nullptr;
  const Parameter* k_norm_ = nullptr;
};

}  // namespace weft
