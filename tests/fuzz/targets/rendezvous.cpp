// The input is what reaches the coordinator of a job of two ranks, whose token is "secret". The
// first byte of each line chooses one of four socket pairs, and the rest is sent over it. The input
// is accepted if the job ends well.

#include <sys/socket.h>

#include <array>
#include <sstream>

#include "comm/coordinator.h"
#include "fuzz/targets.h"

namespace weft::fuzz {
namespace {

Socket connect_to(Coordinator& coordinator) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) fail("cannot make a socket pair");
  coordinator.add_connection(Socket(ends[0]));
  return Socket(ends[1]);
}

void check_reply(std::string_view reply) {
  std::string_view rest = reply;
  const std::string_view word = take_word(rest);
  const bool known =
      word.empty() || word == "take" || word == "deny" || (word == "end" && take_number(rest) >= 0);
  if (!known) fail("the coordinator said: {}", reply);
}

// Closes `peer` if the coordinator has hung up, since serve() would wait for what is sent after.
void read_replies(Socket& peer) {
  while (const auto replies = peer.receive()) {
    if (replies->empty()) return;
    std::ranges::for_each(*replies, check_reply);
  }
  peer = {};
}

}  // namespace

void rendezvous(std::string_view bytes) {
  Coordinator coordinator(2, "secret", {});
  std::array<Socket, 4> peers;
  std::istringstream lines{std::string(bytes)};
  std::optional<Verdict> verdict;
  for (std::string line; !verdict && std::getline(lines, line);) {
    if (line.empty()) continue;
    Socket& sender = peers[static_cast<unsigned char>(line[0]) % peers.size()];
    if (!sender) sender = connect_to(coordinator);
    sender.send(line.substr(1));
    verdict = coordinator.serve();
    for (Socket& peer : peers) {
      if (peer) read_replies(peer);
    }
  }
  if (!verdict) refuse("the job has not ended");
  if (verdict->status != 0) refuse("{}", verdict->message);
}

}  // namespace weft::fuzz
