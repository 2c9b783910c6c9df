#include "infer/penalties.h"

namespace weft::infer {

Penalties::Penalties(const Sampling& sampling, const Tokens& prompt) {
  for (const auto& [token, bias] : sampling.logit_bias) edits_[entry_of(token).edit].bias = bias;
  if (sampling.repetition_penalty == 1) return;
  for (const int32_t token : prompt)
    edits_[entry_of(token).edit].penalty = sampling.repetition_penalty;
}

void Penalties::add_to_reply(int32_t token, const Sampling& sampling) {
  if (sampling.repetition_penalty == 1 && sampling.presence_penalty == 0 &&
      sampling.frequency_penalty == 0)
    return;
  Entry& entry = entry_of(token);
  ops::LogitEdit& edit = edits_[entry.edit];
  edit.penalty = sampling.repetition_penalty;
  edit.bias -= sampling.frequency_penalty;
  if (!std::exchange(entry.is_in_reply, true)) edit.bias -= sampling.presence_penalty;
}

Penalties::Entry& Penalties::entry_of(int32_t token) {
  const auto [entry, is_new] = entries_.try_emplace(token, Entry{edits_.size()});
  if (is_new) edits_.push_back({.row = 0, .token = token});
  return entry->second;
}

}  // namespace weft::infer
