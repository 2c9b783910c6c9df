#include "model/pass.h"

namespace weft {

std::string_view name_of(Recompute recompute) {
  constexpr std::string_view kNames[] = {"none", "selective", "full"};
  return kNames[static_cast<int>(recompute)];
}

Rows stream_rows(const Rows& tokens, const MeshCoordinate& place) {
  const int64_t parts = place.splits_tokens() ? place.layout.tp : 1;
  Rows own = tokens.resized(ceil_div(tokens.count, parts), tokens.capacity / parts);
  own.first = parts > 1 ? place.tp() * own.count : 0;
  return own;
}

TapeScope::TapeScope(Pass& pass, std::string_view name) : pass_(pass), name_(name) {
  pass.tokens.backend->enter(name);
  pass.tape.record(Saves::kNothing, [backend = pass.tokens.backend] { backend->leave(); });
}

TapeScope::~TapeScope() {
  Backend* backend = pass_.tokens.backend;
  backend->leave();
  pass_.tape.record(Saves::kNothing, [backend, name = name_] { backend->enter(name); });
}

}  // namespace weft
