#include "serve/mailbox.h"

#include "core/signals.h"
#include "serve/api_error.h"

namespace weft::serve {

bool Mailbox::post(ChoiceEvent event) {
  const std::lock_guard lock(mutex_);
  if (event.finish) --unfinished_;
  events_.push_back(std::move(event));
  if (!has_come(wake_)) return false;
  wake_ = Wake::kNever;
  return true;
}

void Mailbox::abandon() {
  const std::lock_guard lock(mutex_);
  is_abandoned_ = true;
  bell_.ring();
}

bool Mailbox::ask_to_wake(Wake when) {
  const std::lock_guard lock(mutex_);
  if (is_abandoned_ || has_come(when)) return false;
  wake_ = when;
  return true;
}

bool Mailbox::take(std::vector<ChoiceEvent>& events) {
  events.clear();
  const std::lock_guard lock(mutex_);
  if (is_abandoned_) throw ApiError(500, "the engine has failed. The server's log says why.");
  wake_ = Wake::kNever;
  events.swap(events_);
  return unfinished_ == 0;
}

bool Mailbox::has_come(Wake what) const {
  if (what == Wake::kNever) return false;
  return unfinished_ == 0 || (what == Wake::kAtNextEvent && !events_.empty());
}

BellRinger::BellRinger() {
  const SignalsHeld held;  // The new thread inherits the mask.
  thread_ = std::jthread([this](const std::stop_token& stop) { ring_until(stop); });
}

void BellRinger::ring(std::vector<std::shared_ptr<Mailbox>>& mailboxes) {
  if (mailboxes.size() == 1) {  // Waking the thread would cost as much.
    mailboxes.front()->bell().ring();
  } else if (!mailboxes.empty()) {
    const std::lock_guard lock(mutex_);
    due_.insert(due_.end(), mailboxes.begin(), mailboxes.end());
    has_work_.notify_one();
  }
  mailboxes.clear();
}

void BellRinger::ring_until(const std::stop_token& stop) {
  for (std::vector<std::shared_ptr<Mailbox>> taken;; taken.clear()) {
    std::unique_lock lock(mutex_);
    if (!has_work_.wait(lock, stop, [this] { return !due_.empty(); })) return;
    taken.swap(due_);
    lock.unlock();
    for (const auto& mailbox : taken) mailbox->bell().ring();
  }
}

}  // namespace weft::serve
