#include "comm/coordinator.h"

#include <poll.h>
#include <sys/resource.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "core/error.h"

namespace weft {
namespace {

constexpr double kGreetingSeconds = 10;
constexpr size_t kSpareStrangers = 64;
// How long to wait after a failure, to learn whether all ranks share it or a rank's death caused
// it.
constexpr double kInquestSeconds = 1;

// Compares in constant time.
bool is_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t i = 0; i < std::min(given.size(), secret.size()); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ secret[i]);
  }
  return difference == 0;
}

Socket listen_when_known(const Endpoint& at, double deadline) {
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
    int error = 0;
    for (const std::string& address : resolve(at.host)) {
      if (Socket listener = Socket::listen({address, at.port})) return listener;
      error = errno;
    }
    if (error != EADDRINUSE && error != EACCES && waited.seconds() < deadline) continue;
    fail(
        "rank 0 can't listen on {}: {}. Set MASTER_ADDR to its host, and MASTER_PORT to a free "
        "port.",
        at.text(), error == 0 ? "that name is not known" : std::strerror(error));
  }
}

}  // namespace

Coordinator::Coordinator(int size, std::string token, Deadlines deadlines)
    : token_(std::move(token)), deadlines_(deadlines), ranks_(size) {}

Coordinator::Coordinator(const Endpoint& at, int size, std::string token, Deadlines deadlines)
    : Coordinator(size, std::move(token), deadlines) {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // One for each rank.
    files.rlim_cur = std::min(files.rlim_max, files.rlim_cur + 2 * size);
    setrlimit(RLIMIT_NOFILE, &files);
  }
  listeners_.push_back(listen_when_known(at, deadlines.start));
  // Debian gives a host's own name a loopback address, which is not what other hosts dial.
  if (is_loopback(endpoint().host) && !is_loopback(at.host) && at.host != "localhost") {
    if (Socket outward = Socket::listen({outward_address(), endpoint().port})) {
      listeners_.push_back(std::move(outward));
    }
  }
}

void Coordinator::add_connection(Socket socket) {
  strangers_.push_back({std::move(socket), now_});
  if (strangers_.size() > ranks_.size() + kSpareStrangers) strangers_.pop_front();
}

std::optional<Verdict> Coordinator::serve() {
  std::vector<pollfd> watched;
  const auto watch = [&](const Socket& socket) {
    watched.push_back({socket.descriptor(), POLLIN});
  };
  for (const Rank& rank : ranks_) watch(rank.socket);
  for (const Stranger& stranger : strangers_) watch(stranger.socket);
  for (const Socket& listener : listeners_) watch(listener);
  poll(watched.data(), watched.size(), kPollMilliseconds);
  now_ = clock_.now();

  auto event = watched.begin();
  for (int r = 0; r < std::ssize(ranks_); ++r) {
    if ((event++)->revents == 0) continue;
    if (const auto lines = ranks_[r].socket.receive()) {
      for (const std::string& line : *lines) hear(r, line);
    } else if (signalled_) {  // It had not begun to train, and so had nothing to save.
      end({1, "stopped by a signal."});
    } else {
      end({1, fmt::format("{} has died: it crashed or was killed, perhaps for lack of memory.",
                          name_of(r))});
    }
  }
  for (Stranger& stranger : strangers_) {
    if ((event++)->revents == 0) continue;
    const auto lines = stranger.socket.receive();
    if (!lines) stranger.socket = {};
    if (lines && !lines->empty()) admit(std::move(stranger.socket), *lines);
  }
  std::erase_if(strangers_, [&](const Stranger& stranger) {
    return !stranger.socket || now_ - stranger.came > kGreetingSeconds;
  });
  for (const Socket& listener : listeners_) {
    if ((event++)->revents != 0) add_connection(listener.accept());
  }

  if (now_ - last_beat_ >= kBeatSeconds) {
    tell_all("");
    last_beat_ = now_;
  }
  check_deadlines();
  check_progress();
  weigh_outcomes();
  return verdict_;
}

void Coordinator::admit(Socket socket, const std::vector<std::string>& lines) {
  std::string_view greeting = lines.front();
  if (take_word(greeting) != kGreeting) return;
  const int rank = take_number(greeting);
  const int size = take_number(greeting);
  const std::string_view host = take_word(greeting);
  if (rank < 0 || rank >= size || host.empty()) return;
  if (!is_secret(greeting, token_)) {
    return socket.send("deny its WEFT_JOB_TOKEN is not the job's. Give every rank the same.");
  }
  if (all_arrived())
    return socket.send("deny that job has all its ranks. Use another MASTER_PORT.");

  std::string problem;
  if (size != std::ssize(ranks_)) {
    problem = fmt::format("rank {} on {} counts {} ranks in the job, and rank 0 counts {}.", rank,
                          host, size, ranks_.size());
  } else if (ranks_[rank].socket) {
    problem =
        fmt::format("rank {} was started twice, on {} and on {}.", rank, ranks_[rank].host, host);
  }
  if (!problem.empty()) {
    socket.send("deny " + problem);
    return end({2, problem});
  }
  ranks_[rank] = {std::move(socket), std::string(host), now_};
  ++arrived_;
  for (size_t i = 1; i < lines.size(); ++i) hear(rank, lines[i]);
}

void Coordinator::hear(int rank, std::string_view line) {
  Rank& speaker = ranks_[rank];
  speaker.heard = now_;
  const std::string_view word = take_word(line);
  if (word == "beat") {
    if (take_number(line) == 1) moved_at_ = now_;
    speaker.messages = take_number(line);
    speaker.is_waiting = take_number(line) == 1;
  } else if (word == "give" && !speaker.given) {
    speaker.given = line;
    if (++given_ < std::ssize(ranks_)) return;
    given_ = 0;
    for (Rank& each : ranks_) tell_all("take " + *std::exchange(each.given, {}));
  } else if (word == "done" && !speaker.outcome) {
    speaker.outcome.emplace();
  } else if (word == "fail" && !speaker.outcome) {
    speaker.outcome = {take_number(line) == 2 ? 2 : 1, std::string(line)};
    if (first_failed_) return;
    first_failed_ = rank;
    failed_at_ = now_;
  }
}

void Coordinator::check_deadlines() {
  for (int r = 0; r < std::ssize(ranks_); ++r) {
    if (ranks_[r].socket && now_ - ranks_[r].heard > deadlines_.silence) {
      end({1,
           fmt::format("{} has been silent for {:g} s (--rank-timeout): it is stopped, or cut off.",
                       name_of(r), deadlines_.silence)});
    } else if (!ranks_[r].socket && now_ > deadlines_.start) {
      const int64_t others = std::ssize(ranks_) - arrived_ - 1;
      end({1, fmt::format(
                  "rank {}{} did not arrive at {} within {:g} s (--start-timeout). See its log.", r,
                  others > 0 ? fmt::format(" and {} more", others) : "", endpoint().text(),
                  deadlines_.start)});
    }
  }
}

// The rank at fault is one that waits for nobody, or else the one that has begun fewest messages.
void Coordinator::check_progress() {
  if (!all_arrived()) moved_at_ = now_;
  if (now_ - moved_at_ <= deadlines_.stall) return;
  const auto standing = [](const Rank& rank) {
    return std::pair(rank.is_waiting || rank.given || rank.outcome, rank.messages);
  };
  const auto behind = std::ranges::min_element(ranks_, {}, standing);
  const int64_t alike = std::ranges::count(ranks_, standing(*behind), standing);
  end({1,
       fmt::format("no rank has made progress for {:g} s (--stall-timeout). {}", deadlines_.stall,
                   alike == std::ssize(ranks_)
                       ? "All stand at the same message, so a link or a shared disk may be down."
                       : fmt::format("The others wait for {}{}.",
                                     name_of(static_cast<int>(behind - ranks_.begin())),
                                     alike > 1 ? fmt::format(" and {} more", alike - 1) : ""))});
}

void Coordinator::weigh_outcomes() {
  const bool all_in = std::ranges::all_of(ranks_, [](auto& r) { return r.outcome.has_value(); });
  if (!first_failed_) {
    if (all_in) end({});
    return;
  }
  if (!all_in && now_ - failed_at_ < kInquestSeconds) return;
  Verdict verdict = *ranks_[*first_failed_].outcome;
  const auto shares_it = [&](auto& r) {
    return r.outcome && r.outcome->message == verdict.message;
  };
  if (!std::ranges::all_of(ranks_, shares_it)) {
    verdict.message = fmt::format("{}: {}", name_of(*first_failed_), verdict.message);
  }
  end(verdict);
}

void Coordinator::end(Verdict verdict) {
  if (verdict_) return;
  tell_all(fmt::format("end {} {}", verdict.status, verdict.message));
  verdict_ = std::move(verdict);
}

void Coordinator::pass_on_signal(int number) {
  signalled_ = true;
  if (!all_arrived()) return end({1, "stopped by a signal."});
  tell_all(fmt::format("signal {}", number));
}

void Coordinator::tell_all(std::string_view line) const {
  for (const Rank& rank : ranks_) {
    if (rank.socket) rank.socket.send(line);
  }
}

std::string Coordinator::name_of(int rank) const {
  return fmt::format("rank {} on {}", rank, ranks_[rank].host);
}

}  // namespace weft
