#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft {

// How a job is divided among dp × tp × pp ranks. One device is the layout of all ones.
struct Layout {
  int dp = 1;
  int tp = 1;
  int pp = 1;
  int ep = 1;    // Divides dp: the experts are shared out among each ep data-parallel ranks.
  int vpp = 1;   // Chunks of layers on each stage.
  int zero = 0;  // Shard over dp: 1 the optimizer's state, 2 the gradients too, 3 the weights too.
  int sp = 0;    // Between layers, tensor-parallel ranks each hold a part of the tokens.
  int even = 0;  // Chunks have equally many layers. Otherwise the last has fewer, for the head.

  // "dp=2,tp=2". Where dp is left out, it takes up the rest of `ranks`.
  static Layout parse(std::string_view text, int ranks);
  std::string text() const;

  int ranks() const { return dp * tp * pp; }
  int chunks() const { return pp * vpp; }
  bool operator==(const Layout&) const = default;
};

// Ascending.
std::vector<int> divisors(int number);

// One rank's place in a layout. Neighbouring ranks differ in tp, which talks most; then dp; then
// pp.
struct Place {
  Layout layout;
  int rank = 0;

  int tp() const { return rank % layout.tp; }
  int dp() const { return rank / layout.tp % layout.dp; }
  int pp() const { return rank / (layout.tp * layout.dp); }
  int ep() const { return dp() % layout.ep; }
  bool holds_chunk(int chunk) const { return chunk % layout.pp == pp(); }
  bool splits_tokens() const { return layout.sp != 0 && layout.tp > 1; }
};

}  // namespace weft
