#include "comm/watched.h"

#include "core/activity.h"

namespace weft {
namespace {

class WatchedGroup : public Communicator {
 public:
  explicit WatchedGroup(std::unique_ptr<Communicator> inner)
      : Communicator(inner->rank(), inner->size()), inner_(std::move(inner)) {}

  std::unique_ptr<Request> start(comm::Message message) override {
    ++this_process().messages;
    return std::make_unique<WatchedRequest>(inner_->start(std::move(message)));
  }
  void sum_on_host(std::span<double> values) override {
    ++this_process().messages;
    waiting([&] { inner_->sum_on_host(values); });
  }
  std::unique_ptr<Communicator> split(const std::vector<int>& members) override {
    std::unique_ptr<Communicator> group;
    waiting([&] { group = inner_->split(members); });
    return watched(std::move(group));
  }

 private:
  template <class Wait>
  static void waiting(const Wait& wait) {
    this_process().is_waiting = true;
    wait();
    this_process().is_waiting = false;
  }

  struct WatchedRequest : Request {
    explicit WatchedRequest(std::unique_ptr<Request> own) : inner(std::move(own)) {}
    void wait() override {
      waiting([&] { inner->wait(); });
    }
    std::unique_ptr<Request> inner;
  };

  std::unique_ptr<Communicator> inner_;
};

}  // namespace

std::unique_ptr<Communicator> watched(std::unique_ptr<Communicator> group) {
  return std::make_unique<WatchedGroup>(std::move(group));
}

}  // namespace weft
