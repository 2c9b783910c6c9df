#pragma once

#include <deque>

#include "fabric/net/lane.h"

namespace weft::fabric {

// Control messages (notes) travel on a lane of their own, so that a ping never queues behind data.
// The owner of a mailbox serializes calls to it.
class Mailbox {
 public:
  explicit Mailbox(const Domain& domain);
  ~Mailbox();

  const Address& address() const { return lane_.address(); }
  fi_addr_t reach(const Address& peer) { return lane_.reach(peer); }

  // A note that has not left by the tick `expiry` is dropped, as is one that fails: whoever waits
  // for its answer has a deadline.
  void send(fi_addr_t peer, const Note& note, int64_t expiry);
  // The notes that have arrived complete, with a valid checksum.
  std::vector<Note> collect(int64_t now);
  bool is_sending() const;

 private:
  struct Slot {
    explicit Slot(Lane& lane);
    void submit(Lane& lane, Transfer::Kind kind, fi_addr_t peer);

    Note note{};
    Owned<fid_mr> registration;
    Operation operation;
    int64_t expiry = 0;
  };

  Lane lane_;
  std::deque<Slot> incoming_, outgoing_;
  int oldest_ = 0;  // An index into `incoming_`.
};

}  // namespace weft::fabric
