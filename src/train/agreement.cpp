#include "train/agreement.h"

#include <algorithm>

#include "core/error.h"
#include "core/random.h"

namespace weft {

void require_agreement(Communicator& world, const Description& own) {
  // A fixed size, since even the number of aspects may differ.
  constexpr size_t kMostAspects = 128;
  if (own.size() > kMostAspects) fail("a job's description has {} aspects", own.size());
  std::vector<double> hashes;
  for (const auto& [what, value] : own)
    hashes.push_back(static_cast<double>(RandomKey().with(what).with(value).state >> 12));
  std::vector<double> first_ranks(kMostAspects);
  if (world.rank() == 0) std::ranges::copy(hashes, first_ranks.begin());
  world.sum_on_host(first_ranks);

  // [ranks]: each one's first aspect that differs from rank 0's, counted from 1, or else 0.
  std::vector<double> differences(world.size());
  const auto other = std::ranges::mismatch(hashes, first_ranks).in1;
  if (other != hashes.end()) differences[world.rank()] = other - hashes.begin() + 1;
  world.sum_on_host(differences);
  for (int rank = 1; rank < world.size(); ++rank) {
    if (differences[rank] == 0) continue;
    const int64_t aspect = std::min<int64_t>(differences[rank], std::ssize(own)) - 1;
    refuse("rank {} differs from rank 0 in {}. Give every rank the same command and files.", rank,
           std::next(own.begin(), aspect)->first);
  }
}

bool any_rank(Communicator& group, bool own) {
  double ranks = own ? 1 : 0;
  group.sum_on_host({&ranks, 1});
  return ranks > 0;
}

std::string first_ranks_text(Communicator& world, const std::string& text) {
  constexpr size_t kMostBytes = 128;
  if (text.size() >= kMostBytes) fail("`{}` is too long to share among ranks", text);
  std::vector<double> bytes(kMostBytes);
  if (world.rank() == 0) std::ranges::copy(text, bytes.begin());
  world.sum_on_host(bytes);
  return {bytes.begin(), std::ranges::find(bytes, 0)};
}

}  // namespace weft
