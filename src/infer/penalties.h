#pragma once

#include <unordered_map>

#include "infer/request.h"
#include "ops/logits.h"

namespace weft::infer {

// What a request's penalties and biases do to its next logits: an edit for each token that they
// concern.
class Penalties {
 public:
  Penalties() = default;
  Penalties(const Sampling& sampling, const Tokens& prompt);

  void add_to_reply(int32_t token, const Sampling& sampling);
  // Their rows are not set.
  const std::vector<ops::LogitEdit>& edits() const { return edits_; }

 private:
  struct Entry {
    size_t edit;
    bool is_in_reply = false;
  };
  Entry& entry_of(int32_t token);

  std::vector<ops::LogitEdit> edits_;
  std::unordered_map<int32_t, Entry> entries_;
};

}  // namespace weft::infer
