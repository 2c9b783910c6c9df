#include "fabric/net/port.h"

#include <sys/random.h>

#include <cmath>

namespace weft::fabric {
namespace {

constexpr std::chrono::duration<double> kTick = std::chrono::milliseconds(10);
constexpr int kFarewellTicks = 10;  // How long a closing port waits for its last notes to leave.

uint64_t random_token() {
  uint64_t token = 0;
  if (getrandom(&token, sizeof token, 0) != sizeof token) fail("the kernel gave no random bytes.");
  return token;
}

uint64_t dialect_of(const Device& device) {
  const Nic& nic = device.nic();
  const uint32_t address_kind = device.domains()[0].info.addr_format;
  return digest(fmt::format("{} {} {}", nic.provider, address_kind, nic.largest_piece));
}

bool has_valid_lanes(const Note& note, int most) {
  return note.rails >= 1 && note.rails <= note.lanes && note.lanes <= most;
}

}  // namespace

Port::Port(std::shared_ptr<Device> device, double timeout_seconds)
    : device_(std::move(device)),
      timeout_(std::llround(timeout_seconds / kTick.count())),
      dialect_(dialect_of(*device_)),
      mailbox_(device_->domains()[0]) {
  for (const Domain& domain : device_->domains()) {
    lanes_.emplace_back(domain, lanes_.size() >= nic().rails.size());
  }
  watch_ = std::thread([this] { keep_watch(); });
}

Port::~Port() {
  stopping_ = true;
  watch_.join();
}

double Port::seconds_in(int64_t ticks) { return ticks * kTick.count(); }

void Port::keep_watch() {
  const auto is_sending = [&] {
    const std::lock_guard lock(mutex_);
    return mailbox_.is_sending();
  };
  for (int farewell = 0; !stopping_ || (is_sending() && ++farewell <= kFarewellTicks); ++now_) {
    std::this_thread::sleep_for(kTick);
    nccl::guarded<[](Port* port) {
      port->serve();
      // A provider may owe a peer an answer on a lane where nobody here is waiting.
      for (Lane& lane : port->lanes_) lane.poll();
    }>(this);
  }
}

Handle Port::listen() {
  const std::lock_guard lock(mutex_);
  Handle handle = {.dialect = dialect_, .token = random_token(), .mailbox = mailbox_.address()};
  handle.seal = seal_of(handle);
  unaccepted_[handle.token];
  return handle;
}

std::shared_ptr<Link> Port::accept(uint64_t token) {
  serve();
  const std::lock_guard lock(mutex_);
  auto& waiting = unaccepted_.at(token);
  if (waiting.empty()) return nullptr;
  std::shared_ptr<Link> link = std::move(waiting.front());
  waiting.pop_front();
  return link;
}

void Port::stop_listening(uint64_t token) {
  const std::lock_guard lock(mutex_);
  for (const auto& link : unaccepted_.at(token)) say_goodbye(*link, 0);
  unaccepted_.erase(token);
}

std::shared_ptr<Link> Port::dial(const Handle& handle) {
  if (handle.dialect != dialect_) {
    refuse(
        "a peer doesn't use {} with the same kind of address. Give every rank the same FI_PROVIDER "
        "and WEFT_NET_INTERFACES.",
        nic().provider);
  }
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Link> link = add_link(handle.token, handle.mailbox);
  tell(*link, {.kind = Note::Kind::kHello,
               .rails = static_cast<uint16_t>(nic().rails.size()),
               .lanes = static_cast<uint16_t>(lanes_.size()),
               .addresses = {mailbox_.address()}});
  return link;
}

void Port::ping(const Link& link) {
  const std::lock_guard lock(mutex_);
  tell(link, {.kind = Note::Kind::kPing});
}

void Port::hang_up(const Link& link, uint64_t finished_messages) {
  const std::lock_guard lock(mutex_);
  say_goodbye(link, finished_messages);
}

void Port::shut() {
  for (Lane& lane : lanes_) lane.shut();
  is_shut_ = true;  // Last, since whoever sees it may free a buffer.
}

void Port::serve() {
  const std::lock_guard lock(mutex_);
  for (const Note& note : mailbox_.collect(now())) {
    try {
      note.kind == Note::Kind::kHello ? welcome(note) : obey(note);
    } catch (const InputError& error) {
      nccl::warn(fmt::format("refused a message: {}", error.what()));
    }
  }
}

std::shared_ptr<Link> Port::add_link(uint64_t token, const Address& peer) {
  auto link = std::make_shared<Link>();
  link->token = token;
  link->peer_mailbox = mailbox_.reach(peer);
  link->peer_name = lanes_[0].spell(peer);
  // Connection ids are counted over the whole process, so that no message matches another port's
  // receive. They start at random, so that none matches a later process that gets this address. Id
  // 0 is reserved for notes.
  static std::atomic<uint32_t> count = random_token();
  while (link->id == 0 || links_.contains(link->id)) link->id = ++count % kConnectionNumbers;
  return links_[link->id] = link;
}

void Port::tell(const Link& link, Note note) {
  note.token = link.token;
  note.from = link.id;
  note.to = link.peer_id;
  mailbox_.send(link.peer_mailbox, note, now() + timeout_);
}

void Port::say_goodbye(const Link& link, uint64_t finished_messages) {
  if (link.state == Link::State::kOpen) {
    try {
      tell(link, {.messages = finished_messages, .kind = Note::Kind::kGoodbye});
    } catch (const Error& error) {  // Destructors call this. The peer still has its deadline.
      nccl::warn(fmt::format("closed without telling {}: {}", link.peer_name, error.what()));
    }
  }
  links_.erase(link.id);
}

void Port::welcome(const Note& hello) {
  if (!has_valid_lanes(hello, kMostLanes)) refuse("it asks for {} lanes.", hello.lanes);
  const std::shared_ptr<Link> link = add_link(hello.token, hello.addresses[0]);
  link->peer_id = hello.from;
  const auto listener = unaccepted_.find(hello.token);
  if (listener == unaccepted_.end() || is_shut()) {
    tell(*link, {.kind = Note::Kind::kRefusal});
    links_.erase(link->id);
    refuse("{} asked for a listener that is not here.", link->peer_name);
  }
  link->rails = std::min<int>(hello.rails, nic().rails.size());
  link->lanes = std::min<int>(hello.lanes, lanes_.size());
  link->state = Link::State::kOpen;
  Note answer = {.kind = Note::Kind::kWelcome,
                 .rails = static_cast<uint16_t>(link->rails),
                 .lanes = static_cast<uint16_t>(link->lanes)};
  for (int i = 0; i < link->lanes; ++i) answer.addresses[i] = lanes_[i].address();
  tell(*link, answer);
  listener->second.push_back(link);
}

void Port::obey(const Note& note) {
  const auto found = links_.find(note.to);
  // The connection has been closed.
  if (found == links_.end() || found->second->token != note.token) return;
  Link& link = *found->second;
  const bool is_dialing = link.state == Link::State::kDialing;
  if (is_dialing && note.kind == Note::Kind::kWelcome) {
    if (!has_valid_lanes(note, lanes_.size())) refuse("it offers {} lanes.", note.lanes);
    for (int i = 0; i < note.lanes; ++i) link.peer_lanes[i] = lanes_[i].reach(note.addresses[i]);
    link.peer_id = note.from;
    link.rails = note.rails;
    link.lanes = note.lanes;
    link.state = Link::State::kOpen;
  } else if (is_dialing) {
    if (note.kind != Note::Kind::kPing) link.state = Link::State::kRefused;
  } else if (note.kind == Note::Kind::kPing && !is_shut()) {
    tell(link, {.messages = link.messages, .kind = Note::Kind::kPong});
  } else if (note.kind == Note::Kind::kPong && link.state == Link::State::kOpen) {
    link.peer_messages = note.messages;
    link.has_answer = true;
  } else if (note.kind == Note::Kind::kGoodbye) {
    link.peer_messages = note.messages;
    link.state = Link::State::kPeerClosed;
  }
}

}  // namespace weft::fabric
