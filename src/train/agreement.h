#pragma once

#include <map>
#include <string>

#include "comm/communicator.h"

namespace weft {

// Aspects of a job, named as a user would know them, and their values.
using Description = std::map<std::string, std::string>;

// Refuses on every rank, naming a rank and the aspect, unless all ranks' descriptions are the same.
void require_agreement(Communicator& world, const Description& own);

// Whether `own` is true on any rank of `group`. Each of them calls it, so it is also a barrier.
bool any_rank(Communicator& group, bool own);

// Every rank's text, of any length, in the order of the ranks. Each of them calls it.
std::vector<std::string> all_ranks_texts(Communicator& group, const std::string& own);

// Broadcasts rank 0's `text`. Every rank calls it.
std::string first_ranks_text(Communicator& world, const std::string& text);

}  // namespace weft
