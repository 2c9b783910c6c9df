#pragma once

#include "fabric/net/device.h"
#include "fabric/net/mailbox.h"

namespace weft::fabric {

// What a port knows of one end of a connection. Its non-atomic fields don't change once it is open.
struct Link {
  enum class State { kDialing, kOpen, kRefused, kPeerClosed };

  uint64_t token = 0;
  uint32_t id = 0, peer_id = 0;
  fi_addr_t peer_mailbox = 0;
  std::string peer_name;  // For messages.
  int rails = 1, lanes = 1;
  std::array<fi_addr_t, kMostLanes> peer_lanes{};  // Only a sender has these.

  std::atomic<State> state = State::kDialing;
  std::atomic<uint64_t> messages = 0;       // Posted at this end.
  std::atomic<uint64_t> peer_messages = 0;  // Posted at the other end, as of its last note.
  std::atomic<bool> has_answer = false;     // Whether a ping has been answered.
};

// One communicator's endpoints on one NIC, which all its connections there share. Reliable datagram
// endpoints are connectionless and don't report a dead peer. So the port sets up connections by
// exchanging notes, and its own thread answers pings while the program is busy.
class Port {
 public:
  Port(std::shared_ptr<Device> device, double timeout_seconds);
  ~Port();

  const Nic& nic() const { return device_->nic(); }
  Lane& lane(int index) { return lanes_[index]; }
  std::shared_ptr<const Region> region_for(const Buffer& buffer) {
    return device_->region_for(buffer, lanes_);
  }

  // The time in ticks of the port's thread. It is cheap to read, and stands still while this
  // process is suspended.
  int64_t now() const { return now_.load(std::memory_order_relaxed); }
  int64_t timeout() const { return timeout_; }
  static double seconds_in(int64_t ticks);

  Handle listen();
  // Null until a peer has connected.
  std::shared_ptr<Link> accept(uint64_t token);
  void stop_listening(uint64_t token);
  std::shared_ptr<Link> dial(const Handle& handle);
  void ping(const Link& link);
  void hang_up(const Link& link, uint64_t finished_messages);
  // Reads and answers notes.
  void serve();

  // Closes the endpoints, which is the only way to reclaim a buffer from a provider that won't
  // cancel. Every connection of this port then fails.
  void shut();
  bool is_shut() const { return is_shut_; }

 private:
  std::shared_ptr<Link> add_link(uint64_t token, const Address& peer);
  void tell(const Link& link, Note note);
  void welcome(const Note& hello);
  void obey(const Note& note);
  void say_goodbye(const Link& link, uint64_t finished_messages);
  void keep_watch();

  const std::shared_ptr<Device> device_;
  const int64_t timeout_;
  const uint64_t dialect_;
  std::deque<Lane> lanes_;
  std::atomic<int64_t> now_ = 0;
  std::atomic<bool> is_shut_ = false, stopping_ = false;

  std::mutex mutex_;
  Mailbox mailbox_;
  std::map<uint32_t, std::shared_ptr<Link>> links_;
  std::map<uint64_t, std::deque<std::shared_ptr<Link>>> unaccepted_;  // By listener.
  std::thread watch_;
};

}  // namespace weft::fabric
