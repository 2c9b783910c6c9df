#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// Rotary position embedding of heads that lie side by side, with an optional RMSNorm of each head
// before it. Only the last features of a head are rotated, if `config` has too few for all.
class Rope {
 public:
  // `heads` are this rank's: the queries', and then any keys'.
  Rope(const Builder& builder, const RopeConfig& config, const ops::Heads& heads,
       bool adjacent_pairs = false);
  void add_norms(const Builder& builder, const NormSpec& spec, const std::string& q_name,
                 const std::string& k_name);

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
