#include "serve/engine_loop.h"

#include "serve/api_error.h"

namespace weft::serve {

struct EngineLoop::Order {
  std::vector<Request> choices;  // Until they are given to the engine.
  Stopwatch age;
  std::shared_ptr<Mailbox> mailbox;
  std::vector<Engine::Id> ids;
  std::vector<ChoiceRecord> records;
};

EngineLoop::Ticket::Ticket(EngineLoop& loop, std::shared_ptr<Order> order)
    : loop_(loop), order_(std::move(order)) {}

// The engine needn't be woken: if it is idle, there is nothing to cancel.
EngineLoop::Ticket::~Ticket() {
  const std::lock_guard lock(loop_.mutex_);
  loop_.with_tickets_.erase(order_);
  loop_.left_.push_back(std::move(order_));
}

Mailbox& EngineLoop::Ticket::mailbox() const { return *order_->mailbox; }

EngineLoop::EngineLoop(Engine& engine, int64_t queue, ServerMetrics& metrics)
    : engine_(engine), metrics_(metrics), capacity_(engine.settings().sequences + queue) {}

EngineLoop::Ticket EngineLoop::submit(std::vector<Request> choices, Stopwatch age) {
  const int64_t count = std::ssize(choices);
  if (count > capacity_) {
    throw ApiError(
        400, fmt::format("the request has {} choices, and the server holds {}.", count, capacity_),
        "n");
  }
  for (const Request& choice : choices) engine_.check(choice);
  auto order = std::make_shared<Order>(Order{std::move(choices), age});
  order->mailbox = std::make_shared<Mailbox>(count);

  const std::lock_guard lock(mutex_);
  if (has_failed_) throw ApiError(503, "the engine has failed. The server's log says why.");
  if (load_ + count > capacity_)
    throw ApiError(429, "the server's queue is full. Try again.", "", "rate_limit_exceeded");
  load_ += count;
  arrived_.push_back(order);
  with_tickets_.insert(order);
  has_arrivals_.notify_one();
  return {*this, std::move(order)};
}

void EngineLoop::turn() try {
  Orders arrived, left;
  {
    std::unique_lock lock(mutex_);
    if (engine_.is_idle() && arrived_.empty())
      has_arrivals_.wait_for(lock, std::chrono::milliseconds(100));
    arrived.swap(arrived_);
    left.swap(left_);
  }
  for (const auto& order : arrived) start(order);
  for (const auto& order : left) {
    for (const Engine::Id id : order->ids) engine_.cancel(id);
  }
  if (!engine_.is_idle()) engine_.step();
  metrics_.set_engine_counts(engine_.counts());
  ringer_.ring(to_wake_);
} catch (...) {
  abandon_all();
  throw;
}

void EngineLoop::start(const std::shared_ptr<Order>& order) {
  order->records.resize(order->choices.size());
  for (Request& request : std::exchange(order->choices, {})) {
    const int32_t choice = std::ssize(order->ids);
    ChoiceRecord* record = &order->records[choice];
    record->prompt_tokens = std::ssize(request.prompt);
    request.on_token = [=, this, goes_on = std::move(request.on_token)](const Token& token) {
      if (!token.is_prompt && record->new_tokens++ == 0) record->first_s = order->age.seconds();
      post(*order, {choice, token});
      return !goes_on || goes_on(token);
    };
    // The place is given back first, since the client may send its next request at once.
    request.on_finish = [=, this](Finish finish, int64_t reused) {
      {
        const std::lock_guard lock(mutex_);
        --load_;
      }
      record->last_s = order->age.seconds();
      metrics_.count_choice(*record, finish);
      post(*order, {.choice = choice, .finish = finish, .reused = reused});
    };
    order->ids.push_back(engine_.submit(std::move(request)));
  }
}

void EngineLoop::post(const Order& order, ChoiceEvent event) {
  if (order.mailbox->post(std::move(event))) to_wake_.push_back(order.mailbox);
}

void EngineLoop::abandon_all() {
  const std::lock_guard lock(mutex_);
  has_failed_ = true;
  for (const auto& order : with_tickets_) order->mailbox->abandon();
}

}  // namespace weft::serve
