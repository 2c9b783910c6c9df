#pragma once

#include "infer/paged_cache.h"
#include "infer/penalties.h"

namespace weft::infer {

// A request that hasn't ended. Its tokens are the prompt, and the reply so far.
struct Sequence : Context {
  // Those of its tokens that the model must still compute before it reports another.
  int64_t pending() const { return std::min(std::ssize(tokens), end - 1) - computed; }
  // The first position whose logits are wanted.
  int64_t first_sampled() const { return next - 1; }

  int64_t id = 0;
  Request request;
  Penalties penalties;
  int64_t next = 0, end = 0;      // The positions of the tokens that it has yet to report.
  std::optional<int64_t> reused;  // The tokens that it found in the cache when it first ran.
  int64_t branch = 0;             // A length at which other requests want to continue from it.
  int64_t chunk = 0;              // Its tokens in this step.
};

}  // namespace weft::infer
