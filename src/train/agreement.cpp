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

// Each rank adds its bytes to zeros, four of them to a number.
std::vector<std::string> all_ranks_texts(Communicator& group, const std::string& own) {
  std::vector<double> sizes(group.size());
  sizes[group.rank()] = static_cast<double>(own.size());
  group.sum_on_host(sizes);
  std::vector<size_t> starts = {0};
  for (const double size : sizes) starts.push_back(starts.back() + static_cast<size_t>(size));

  std::vector<uint32_t> words(starts.back() / sizeof(uint32_t) + 1);
  char* const bytes = reinterpret_cast<char*>(words.data());
  std::ranges::copy(own, bytes + starts[group.rank()]);
  std::vector<double> sums(words.begin(), words.end());
  group.sum_on_host(sums);
  std::ranges::transform(sums, words.begin(),
                         [](double sum) { return static_cast<uint32_t>(sum); });

  std::vector<std::string> texts(group.size());
  for (size_t r = 0; r < texts.size(); ++r)
    texts[r].assign(bytes + starts[r], bytes + starts[r + 1]);
  return texts;
}

std::string first_ranks_text(Communicator& world, const std::string& text) {
  return all_ranks_texts(world, world.rank() == 0 ? text : "").front();
}

}  // namespace weft
