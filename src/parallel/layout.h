#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft {

// How a job is divided among dp × tp × pp ranks: data, tensor and pipeline parallelism. The default
// is a single device.
struct Layout {
  int dp = 1;
  int tp = 1;
  int pp = 1;
  int ep = 1;   // Expert parallelism: each ep data-parallel ranks shard the experts. It divides dp.
  int vpp = 1;  // Virtual pipeline stages: chunks of layers on each stage.
  // The ZeRO stage: 1 shards the optimizer state over dp, 2 also the gradients, and 3 also the
  // weights (FSDP).
  int zero = 0;
  int sp = 0;  // Sequence parallelism: between layers, each tp rank holds part of the tokens.
  // All chunks have the same number of layers. Otherwise the last has fewer, to make up for the
  // output head.
  int even = 0;

  // Parses "dp=2,tp=2". If dp is left out, it takes up the rest of `ranks`.
  static Layout parse(std::string_view text, int ranks);
  std::string text() const;

  int ranks() const { return dp * tp * pp; }
  int chunks() const { return pp * vpp; }
  bool operator==(const Layout&) const = default;
};

// In ascending order.
std::vector<int> divisors(int number);

// One rank's position in the device mesh. The fastest-varying axis is tp, which communicates most,
// followed by dp and then pp.
struct MeshCoordinate {
  Layout layout;
  int rank = 0;

  int tp() const { return rank % layout.tp; }
  int dp() const { return rank / layout.tp % layout.dp; }
  int pp() const { return rank / (layout.tp * layout.dp); }
  int ep() const { return dp() % layout.ep; }
  bool holds_chunk(int chunk) const { return chunk % layout.pp == pp(); }
  // Whether this rank is the one, among those with the same rows, whose losses are counted.
  bool reports_losses() const { return tp() == 0 && pp() == layout.pp - 1; }
  bool splits_tokens() const { return layout.sp != 0 && layout.tp > 1; }
};

}  // namespace weft
