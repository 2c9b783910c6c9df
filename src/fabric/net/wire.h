#pragma once

// The wire format between two processes, both of which must be little-endian.

#include <algorithm>
#include <array>
#include <type_traits>

#include "fabric/discovery/libfabric.h"
#include "fabric/net/interface.h"

namespace weft::fabric {

// A small message is one piece, its head. A large one has an empty head, which carries the size as
// completion data, and from that both ends cut the same stripes.
constexpr size_t kLeastStripe = 256 << 10;

// The size of each stripe, or 0 for a message that is sent whole.
constexpr size_t stripe_of(size_t bytes, size_t lanes, size_t largest_piece) {
  if (bytes <= largest_piece && (lanes == 1 || bytes < 2 * kLeastStripe)) return 0;
  const auto parts = [](size_t whole, size_t part) { return (whole + part - 1) / part; };
  constexpr size_t kAlignment = 128;  // A line of LL128 is never cut.
  const size_t count = std::max(std::min(bytes / kLeastStripe, lanes), parts(bytes, largest_piece));
  return parts(parts(bytes, count), kAlignment) * kAlignment;
}

// Tags are matched whole: libfabric 1.17's shm forgets a receive's mask if the message came first.
constexpr uint32_t kConnectionNumbers = 1 << 24;
constexpr uint64_t tag_of(uint64_t connection, uint64_t message, uint64_t piece) {
  return connection << 12 | message % 256 << 4 | piece;
}

// What a listener gives NCCL to carry to the other side.
struct Handle {
  uint64_t seal;
  uint64_t dialect;  // A digest of the provider's name, kind of address and largest piece.
  uint64_t token;    // Random. Every note about this listener's connections repeats it.
  Address mailbox;
};
static_assert(sizeof(Handle) <= nccl::kHandleBytes);

// A message about a connection, from one mailbox to another.
struct Note {
  enum class Kind : uint32_t {
    kHello,    // To a listener.
    kWelcome,  // This and kRefusal are the listener's answers.
    kRefusal,
    kPing,  // From an end that has waited for a while.
    kPong,
    kGoodbye,
  };

  uint64_t seal;
  uint64_t token;
  uint64_t messages;  // Pong: how many this end has posted. Goodbye: how many it finished.
  Kind kind;
  uint32_t from;  // Each end numbers a connection for itself.
  uint32_t to;
  uint16_t rails;  // Hello: what the sender has. Welcome: what both will use.
  uint16_t lanes;
  std::array<Address, kMostLanes> addresses;  // Hello: the mailbox. Welcome: the lanes.
};

// A checksum of all fields after `seal`, and of this protocol's version.
template <class T>
  requires std::has_unique_object_representations_v<T>
uint64_t seal_of(const T& sealed) {
  const std::string_view bytes(reinterpret_cast<const char*>(&sealed), sizeof sealed);
  return digest("weft net 1") ^ digest(bytes.substr(sizeof sealed.seal));
}

}  // namespace weft::fabric
