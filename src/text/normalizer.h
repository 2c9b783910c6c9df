#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "text/pattern.h"
#include "text/piece.h"

namespace weft {

// Rewrites text before it is split.
struct Normalizer {
  struct Unicode {
    bool compose;     // NFC and NFKC.
    bool compatible;  // NFKC and NFKD.
  };
  struct Lowercase {};
  struct Prepend {
    std::string text;
  };
  struct Replace {
    TextPattern pattern;
    std::string text;
  };
  struct Strip {
    bool left;
    bool right;
  };
  using Step = std::variant<Unicode, Lowercase, Prepend, Replace, Strip>;

  std::vector<Step> steps;

  // Calls `use` with the result, unless that is empty.
  void apply(TextPiece piece, const std::function<void(TextPiece)>& use) const;
  std::string apply(std::string_view text, Start start) const;

  // Whether the parts of a text that is cut between words can be normalized separately.
  bool is_local() const;
};

}  // namespace weft
