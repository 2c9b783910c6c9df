#include "comm/communicator.h"

#include <algorithm>

namespace weft {

std::unique_ptr<Communicator::Request> SilentCommunicator::start(comm::Message message) {
  struct Held : Request {  // Holds the tensors, so that a dry run frees them when a real one would.
    explicit Held(comm::Message held) : message(std::move(held)) {}
    void wait() override {}
    comm::Message message;
  };
  return std::make_unique<Held>(std::move(message));
}

std::unique_ptr<Communicator> SilentCommunicator::split(const std::vector<int>& members) {
  return std::make_unique<SilentCommunicator>(std::ranges::find(members, rank()) - members.begin(),
                                              members.size());
}

}  // namespace weft
