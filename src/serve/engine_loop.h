#pragma once

#include <set>

#include "infer/engine.h"
#include "serve/mailbox.h"
#include "serve/server_metrics.h"

namespace weft::serve {

// Lets many threads use an engine that one thread steps.
class EngineLoop {
  struct Order;

 public:
  // A request's place in the engine. Destroying it cancels what hasn't finished.
  class Ticket {
   public:
    Ticket(EngineLoop& loop, std::shared_ptr<Order> order);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    Mailbox& mailbox() const;

   private:
    EngineLoop& loop_;
    std::shared_ptr<Order> order_;
  };

  // Up to `queue` choices may wait, beyond those that the engine runs at once.
  EngineLoop(Engine& engine, int64_t queue, ServerMetrics& metrics);

  int64_t capacity() const { return capacity_; }

  // For any thread. Queues all of `choices`, or throws an ApiError and queues none. A choice's own
  // on_token may stop it, and runs on the engine's thread. `age` counts from the request's arrival.
  Ticket submit(std::vector<Request> choices, Stopwatch age);

  // For the engine's thread. Takes in what has come and steps once, or waits a moment if there is
  // nothing to do. If the engine throws, all requests fail, and later ones are refused.
  void turn();

 private:
  using Orders = std::vector<std::shared_ptr<Order>>;

  void start(const std::shared_ptr<Order>& order);
  void post(const Order& order, ChoiceEvent event);
  void abandon_all();

  Engine& engine_;
  ServerMetrics& metrics_;
  const int64_t capacity_;

  std::mutex mutex_;  // For the members of this paragraph.
  std::condition_variable has_arrivals_;
  Orders arrived_, left_;
  std::set<std::shared_ptr<Order>> with_tickets_;
  int64_t load_ = 0;  // The choices that have been admitted, and haven't finished.
  bool has_failed_ = false;

  std::vector<std::shared_ptr<Mailbox>> to_wake_;
  BellRinger ringer_;
};

}  // namespace weft::serve
