#include "fabric/net/mailbox.h"

#include <utility>

namespace weft::fabric {
namespace {

constexpr int kPostedNotes = 32;  // The provider keeps any more until there is room.

}  // namespace

Mailbox::Slot::Slot(Lane& lane)
    : registration(lane.register_buffer({reinterpret_cast<char*>(&note), sizeof note})) {}

void Mailbox::Slot::submit(Lane& lane, Transfer::Kind kind, fi_addr_t peer) {
  void* descriptor = registration ? fi_mr_desc(registration.get()) : nullptr;
  lane.submit(operation, {kind, &note, sizeof note, descriptor, peer});
}

Mailbox::Mailbox(const Domain& domain) : lane_(domain, false) {
  for (int i = 0; i < kPostedNotes; ++i) incoming_.emplace_back(lane_);
  for (Slot& slot : incoming_) slot.submit(lane_, Transfer::Kind::kReceive, FI_ADDR_UNSPEC);
}

Mailbox::~Mailbox() { lane_.shut(); }

void Mailbox::send(fi_addr_t peer, const Note& note, int64_t expiry) {
  const auto is_free = [](const Slot& slot) { return !slot.operation.is_pending(); };
  const auto free = std::ranges::find_if(outgoing_, is_free);
  Slot& slot = free != outgoing_.end() ? *free : outgoing_.emplace_back(lane_);
  slot.note = note;
  slot.note.seal = seal_of(note);
  slot.expiry = expiry;
  slot.submit(lane_, Transfer::Kind::kSend, peer);
}

std::vector<Note> Mailbox::collect(int64_t now) {
  lane_.poll();
  for (Slot& slot : outgoing_) {
    if (slot.operation.is_pending() && now > slot.expiry) lane_.withdraw(slot.operation);
  }
  std::vector<Note> notes;
  // Slots fill in turn, so a goodbye never overtakes its welcome.
  for (int i = 0; i < kPostedNotes && !incoming_[oldest_].operation.is_pending(); ++i) {
    Slot& slot = incoming_[std::exchange(oldest_, (oldest_ + 1) % kPostedNotes)];
    const Operation& receive = slot.operation;
    if (receive.error == 0 && receive.transfer.bytes == sizeof(Note) &&
        slot.note.seal == seal_of(slot.note)) {
      notes.push_back(slot.note);
    } else {
      nccl::warn("refused a malformed message. Every rank needs the same release of the plugin.");
    }
    slot.submit(lane_, Transfer::Kind::kReceive, FI_ADDR_UNSPEC);
  }
  return notes;
}

bool Mailbox::is_sending() const {
  return std::ranges::any_of(outgoing_,
                             [](const Slot& slot) { return slot.operation.is_pending(); });
}

}  // namespace weft::fabric
