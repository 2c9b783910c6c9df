#include "fabric/net/connection.h"

#include <rdma/fi_errno.h>

namespace weft::fabric {
namespace {

constexpr int kPingsInATimeout = 4;
// The wait for a provider to return buffers is counted in polls, because a clock would keep running
// while this process waits for a core.
constexpr int kWithdrawalLooks = 100;
constexpr auto kBetweenLooks = std::chrono::milliseconds(1);

std::string too_much(const Request& receive) {
  return fmt::format("sent more than the {} bytes that were expected", receive.bytes);
}

}  // namespace

Connection::Connection(std::shared_ptr<Port> port, std::shared_ptr<Link> link, bool sends)
    : port_(std::move(port)), link_(std::move(link)), sends_(sends), looked_at_(port_->now()) {}

Connection::~Connection() {
  abandon();
  port_->hang_up(*link_, finished_);
}

bool Connection::is_open() {
  port_->serve();
  const Link::State state = link_->state;
  if (state == Link::State::kRefused) lose("refused the connection: its listener has closed");
  if (state == Link::State::kDialing && port_->now() - looked_at_ > port_->timeout()) {
    lose(fmt::format("did not answer in {:g} s. Check that WEFT_NET_INTERFACES names a link to it",
                     Port::seconds_in(port_->timeout())));
  }
  return state != Link::State::kDialing;
}

std::unique_ptr<Memory> Connection::register_buffer(const Buffer& buffer) {
  return std::make_unique<Memory>(Memory{port_, port_->region_for(buffer)});
}

void Connection::deregister(std::unique_ptr<Memory> memory) {
  const std::lock_guard lock(mutex_);
  const auto uses_it = [&](const Request& request) {
    return request.kind != Request::Kind::kIdle && request.memory == memory.get();
  };
  if (!memory || std::ranges::none_of(requests_, uses_it)) return;
  if (failure_.empty()) failure_ = "memory was deregistered while a message was using it.";
  abandon();
}

Request* Connection::send(void* data, size_t bytes, const Memory* memory) {
  const std::lock_guard lock(mutex_);
  const size_t largest = port_->nic().largest_message;
  if (bytes > largest) refuse("a message has {} bytes, and the limit is {}.", bytes, largest);
  if (started_ - finished_ == nccl::kRequestsInFlight && failure_.empty()) return nullptr;
  Request& request = start(Request::Kind::kSend, data, bytes, memory);
  if (stripe_for(bytes) == 0) {
    submit(request, home_lane(), 0, bytes);
  } else {
    submit(request, home_lane(), 0, 0, bytes - 1);
    submit_stripes(request, bytes);
  }
  return &request;
}

Request* Connection::receive(void* data, size_t room, const Memory* memory) {
  const std::lock_guard lock(mutex_);
  if (started_ - finished_ == nccl::kRequestsInFlight && failure_.empty()) return nullptr;
  Request& request = start(Request::Kind::kReceive, data, room, memory);
  headless_.push_back(&request);
  submit(request, home_lane(), 0, std::min<size_t>(room, port_->nic().largest_piece));
  return &request;
}

// A NIC's writes may still be on their way to the GPU when it reports them. A read can't overtake
// them, so each rail reads a byte back.
Request* Connection::flush(void* data, size_t bytes, const Memory* memory) {
  if (bytes == 0 || memory == nullptr || !memory->region->buffer.on_gpu) return nullptr;
  const std::lock_guard lock(mutex_);
  if (!flushed_region_) flushed_region_ = port_->region_for({flushed_.data(), flushed_.size()});
  Request& request = start(Request::Kind::kFlush, data, bytes, memory);
  const Region& region = *memory->region;
  for (int i = 0; i < std::min<int>(link_->lanes, port_->nic().rails.size()); ++i) {
    Lane& lane = port_->lane(i);
    const Transfer read = {.kind = Transfer::Kind::kRead,
                           .data = &flushed_[i],
                           .bytes = 1,
                           .descriptor = flushed_region_->descriptor(i),
                           .peer = lane.reach(lane.address()),
                           .remote_address = lane.remote_address(region.buffer, data),
                           .remote_key = fi_mr_key(region.by_lane[i].get())};
    lane.submit(request.pieces[request.piece_count++], read);
  }
  return &request;
}

Request& Connection::start(Request::Kind kind, void* data, size_t bytes, const Memory* memory) {
  if (!failure_.empty()) throw nccl::RemoteError(failure_);
  if (sends_ != (kind == Request::Kind::kSend))
    refuse("a connection was used against its direction.");
  if (bytes > 0 && memory != nullptr && !memory->region->covers(data, bytes) &&
      memory->region->by_lane[0]) {
    refuse("a message of {} bytes lies outside its registration.", bytes);
  }
  if (idle_.empty()) idle_.push_back(&requests_.emplace_back());
  Request& request = *idle_.back();
  idle_.pop_back();
  request.connection = this;
  request.kind = kind;
  request.has_all_pieces = kind != Request::Kind::kReceive;
  request.number = kind != Request::Kind::kFlush ? started_++ : 0;
  request.data = static_cast<char*>(data);
  request.bytes = bytes;
  request.memory = memory;
  request.piece_count = 0;
  link_->messages.store(started_, std::memory_order_relaxed);
  return request;
}

void Connection::submit(Request& request, int lane, size_t offset, size_t bytes,
                        std::optional<uint32_t> completion_data) {
  const int piece = request.piece_count++;
  port_->lane(lane).submit(
      request.pieces[piece],
      {.kind = sends_ ? Transfer::Kind::kSend : Transfer::Kind::kReceive,
       .data = request.data + offset,
       .bytes = bytes,
       .descriptor = request.memory != nullptr ? request.memory->region->descriptor(lane) : nullptr,
       .peer = sends_ ? link_->peer_lanes[lane] : FI_ADDR_UNSPEC,
       .tag = tag_of(tag_id(), request.number, piece),
       .completion_data = completion_data});
}

size_t Connection::stripe_for(size_t bytes) const {
  return stripe_of(bytes, link_->lanes, port_->nic().largest_piece);
}

// Successive messages start on different lanes, which evens out those that fill only some.
void Connection::submit_stripes(Request& request, size_t bytes) {
  const size_t stripe = stripe_for(bytes);
  size_t turn = tag_id() + request.number * ((bytes + stripe - 1) / stripe);
  for (size_t offset = 0; offset < bytes; offset += stripe) {
    submit(request, turn++ % link_->lanes, offset, std::min(stripe, bytes - offset));
  }
}

void Connection::read_heads() {
  for (; !headless_.empty() && !headless_.front()->pieces[0].is_pending(); headless_.pop_front()) {
    Request& request = *headless_.front();
    request.has_all_pieces = true;
    const std::optional<uint32_t> last_byte = request.pieces[0].transfer.completion_data;
    if (!last_byte) continue;
    const int64_t bytes = int64_t{*last_byte} + 1;
    if (std::cmp_greater(bytes, request.bytes)) lose(too_much(request));
    if (bytes > port_->nic().largest_message || stripe_for(bytes) == 0)
      lose("sent a malformed head");
    submit_stripes(request, bytes);
  }
}

std::optional<size_t> Connection::test(Request& request) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw nccl::RemoteError(failure_);
  if (request.kind == Request::Kind::kIdle) refuse("a request was tested after it had finished.");
  const auto is_pending = [](const Operation& piece) { return piece.is_pending(); };
  if (!request.has_all_pieces || std::ranges::any_of(request.operations(), is_pending)) {
    Lane& home = port_->lane(home_lane());
    home.drive();
    for (const Operation& piece : request.operations()) {
      if (piece.lane != &home && piece.is_pending()) piece.lane->drive();
    }
    read_heads();
  }

  size_t bytes = 0;
  bool is_done = request.has_all_pieces;
  for (const Operation& piece : request.operations()) {
    if (piece.is_pending()) {
      is_done = false;
    } else if (piece.error == FI_ETRUNC) {
      lose(too_much(request));
    } else if (piece.error != 0) {
      lose(fmt::format("is lost: {}", libfabric().strerror(piece.error)));
    } else {
      bytes += piece.transfer.bytes;
    }
  }
  if (!is_done) {
    watch(request);
    return std::nullopt;
  }
  finished_ += request.kind != Request::Kind::kFlush ? 1 : 0;
  silence_ = 0;
  request.kind = Request::Kind::kIdle;
  idle_.push_back(&request);
  return bytes;
}

// A peer may take any time to post its half of a message, as long as it answers pings. Once both
// halves are posted, answers no longer extend the deadline, since the lane itself may be broken.
void Connection::watch(const Request& waiting) {
  const int64_t now = port_->now();
  if (now == looked_at_) return;
  if (port_->is_shut()) lose("is cut off, since another connection was closed in mid-message");
  const bool has_answer = link_->has_answer.exchange(false);
  const bool has_closed = link_->state == Link::State::kPeerClosed;
  const bool peer_has_posted = link_->peer_messages > waiting.number;
  if (has_closed && !peer_has_posted) lose("has closed the connection");
  if (has_answer && !peer_has_posted) silence_ = 0;

  const int64_t interval = port_->timeout() / kPingsInATimeout;
  const int64_t before = silence_;
  // This process may not have polled for a while.
  silence_ += std::min(now - std::exchange(looked_at_, now), interval);
  if (silence_ >= port_->timeout()) {
    lose(fmt::format("has {} for {:g} s (WEFT_NET_TIMEOUT): it is dead, stopped or cut off",
                     peer_has_posted ? "not finished a message" : "been silent",
                     Port::seconds_in(port_->timeout())));
  }
  if (silence_ / interval > before / interval && !has_closed) port_->ping(*link_);
}

// NCCL is about to free the buffers, so the provider must release them, by cancelling or by closing
// the endpoints.
void Connection::abandon() {
  std::vector<Operation*> pending;
  for (Request& request : requests_) {
    for (Operation& piece : request.operations()) {
      if (piece.is_pending()) pending.push_back(&piece);
    }
  }
  for (Operation* piece : pending) piece->lane->withdraw(*piece);
  int vain_looks = 0;
  for (const Operation* piece : pending) {
    while (piece->is_pending() && !port_->is_shut()) {
      piece->lane->look();
      if (!piece->is_pending()) break;
      ++vain_looks < kWithdrawalLooks ? std::this_thread::sleep_for(kBetweenLooks) : port_->shut();
    }
  }
}

void Connection::lose(std::string_view what) {
  failure_ = fmt::format("the peer at {} {}.", link_->peer_name, what);
  throw nccl::RemoteError(failure_);
}

}  // namespace weft::fabric
