#pragma once

#include <deque>

#include "comm/protocol.h"
#include "comm/socket.h"

namespace weft {

// Admits a job's ranks, watches them, and decides how the job has ended. It runs in the process
// that started the ranks, or else on a thread of rank 0.
class Coordinator {
 public:
  // Port 0 takes any free one. Waits for a name that isn't known yet.
  Coordinator(const Endpoint& at, int size, std::string token, Deadlines deadlines);
  // Listens nowhere, so its connections come through add_connection().
  Coordinator(int size, std::string token, Deadlines deadlines);

  // The other end becomes a rank if it greets with the job's token.
  void add_connection(Socket socket);

  Endpoint endpoint() const {
    return listeners_.empty() ? Endpoint() : listeners_.front().own_end();
  }

  // Serves for a moment. The verdict, once there is one, has been sent to the ranks.
  std::optional<Verdict> serve();
  void pass_on_signal(int number);
  void end(Verdict verdict);

 private:
  struct Rank {
    Socket socket;
    std::string host;  // Empty until it arrives.
    double heard = 0;
    int messages = 0;
    bool is_waiting = false;
    std::optional<std::string> given;
    std::optional<Verdict> outcome;
  };
  struct Stranger {
    Socket socket;
    double came;
  };

  bool all_arrived() const { return arrived_ == std::ssize(ranks_); }
  void admit(Socket socket, const std::vector<std::string>& lines);
  void hear(int rank, std::string_view line);
  void check_deadlines();
  void check_progress();
  void weigh_outcomes();
  void tell_all(std::string_view line) const;
  std::string name_of(int rank) const;

  std::vector<Socket> listeners_;
  std::string token_;
  Deadlines deadlines_;
  std::vector<Rank> ranks_;
  std::deque<Stranger> strangers_;
  int arrived_ = 0, given_ = 0;
  bool signalled_ = false;
  WakingClock clock_;
  double now_ = 0, last_beat_ = 0, failed_at_ = 0, moved_at_ = 0;
  std::optional<int> first_failed_;
  std::optional<Verdict> verdict_;
};

}  // namespace weft
