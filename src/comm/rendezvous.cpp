#include "comm/rendezvous.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <thread>

#include "comm/coordinator.h"
#include "comm/spawn.h"
#include "comm/watched.h"
#include "core/activity.h"
#include "core/error.h"

namespace weft {
namespace {

using namespace std::chrono_literals;

size_t hash_of_own_cores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores});
}

}  // namespace

Rendezvous::Rendezvous(Launch launch, Deadlines deadlines, EndProcess end_process)
    : launch_(std::move(launch)),
      deadlines_(deadlines),
      end_process_(end_process),
      speaks_(launch_.by == Launch::By::kVariables) {
  if (launch_.coordinator.port == 0) {
    learn_endpoint_through_mpi();
  } else if (rank() == 0 && launch_.by != Launch::By::kWeft) {
    start_coordinator();
  }
  dial();
  const std::string host = host_name();
  send(fmt::format("{} {} {} {} {}", kGreeting, rank(), size(), host, launch_.token));
  std::thread([this] { watch(); }).detach();

  const std::vector<std::string> seats = gather(fmt::format("{} {}", host, hash_of_own_cores()));
  for (std::string_view seat : seats) hosts_.emplace_back(take_word(seat));
  local_rank_ = std::count(hosts_.begin(), hosts_.begin() + rank(), host);
  ranks_on_own_cores_ = std::ranges::count(seats, seats[rank()]);
  // Once in each log: where hosts have their own, the first rank on each.
  speaks_ = !launch_.shares_output && local_rank_ == 0 && rank() != 0;
}

const TransportModule& Rendezvous::load(std::string_view transport) {
  return *transports_.emplace_back(&load_transport(transport));
}

void Rendezvous::start_coordinator() {
  auto coordinator =
      std::make_unique<Coordinator>(launch_.coordinator, size(), launch_.token, deadlines_);
  launch_.coordinator = coordinator->endpoint();
  std::thread([own = std::move(coordinator), end_process = end_process_] {
    std::optional<Verdict> verdict;
    while (!verdict) verdict = own->serve();
    end_process(*verdict, true);  // Only now, so that every rank has been told.
  }).detach();
}

void Rendezvous::learn_endpoint_through_mpi() {
  std::promise<void> started;  // Destroying it also ends the wait.
  std::thread([own = rank(), seconds = deadlines_.start, done = started.get_future(),
               end_process = end_process_] {
    if (done.wait_for(1s * seconds) == std::future_status::ready) return;
    end_process(
        {1, fmt::format("rank {} gave up on MPI's start after {:g} s (--start-timeout). Set "
                        "MASTER_ADDR and MASTER_PORT to learn which rank is missing.",
                        own, seconds)},
        true);
  }).detach();
  const TransportModule& mpi = load("mpi");
  mpi.broadcast("");  // MPI starts before the coordinator's clock does.
  auto& [host, port] = launch_.coordinator;
  if (rank() == 0) {
    if (host.empty()) host = outward_address();
    if (launch_.token.empty()) launch_.token = random_token();
    start_coordinator();
  }
  const std::string text = mpi.broadcast(fmt::format("{} {} {}", host, port, launch_.token));
  std::string_view rest = text;
  const std::string_view address = take_word(rest);
  if (host.empty()) host = address;
  port = take_number(rest);
  launch_.token = rest;
}

void Rendezvous::dial() {
  const Endpoint& to = launch_.coordinator;
  for (const Stopwatch waited;; std::this_thread::sleep_for(250ms)) {
    std::string reason = "that name is not known";
    for (const std::string& address : resolve(to.host)) {
      socket_ = Socket::connect({address, to.port});
      if (socket_) return;
      reason = std::strerror(errno);
    }
    if (waited.seconds() < deadlines_.start) continue;
    fail("rank {} did not reach rank 0 at {} within {:g} s (--start-timeout): {}.", rank(),
         to.text(), deadlines_.start, reason);
  }
}

std::unique_ptr<Communicator> Rendezvous::connect(Backend& backend) {
  const std::vector<std::string> kinds = gather(std::string(backend.info().kind().name));
  const DeviceKind first = kind_of_device(kinds[0]);
  for (int other = 1; other < size(); ++other) {
    if (kind_of_device(kinds[other]).transport == first.transport) continue;
    refuse("rank {} is on {}, and rank 0 is on {}. Give every rank the same --device.", other,
           kinds[other], kinds[0]);
  }
  if (!first.needs_mpi() || launch_.has_mpi)
    return watched(load(first.transport).connect(*this, backend));
  try {
    load("oneccl");
  } catch (const InputError& error) {
    refuse("all {} ranks have met, but on {} they need mpirun, srun --mpi=pmix or oneCCL, and {}",
           size(), kinds[0], error.what());
  }
  return watched(transports_.back()->connect(*this, backend));
}

std::string Rendezvous::interface() const {
  const std::string own = socket_.own_end().host;
  return interface_with(is_loopback(own) ? outward_address() : own);
}

void Rendezvous::send(std::string_view line) {
  const std::lock_guard lock(mutex_);
  socket_.send(line);
}

std::vector<std::string> Rendezvous::gather(const std::string& line) {
  send("give " + line);
  std::unique_lock lock(mutex_);
  taken_changed_.wait(lock, [&] { return std::ssize(taken_) == size(); });
  return std::exchange(taken_, {});
}

void Rendezvous::report_failure(int status, const std::string& message) {
  send(fmt::format("fail {} {}", status, message));
}

void Rendezvous::leave(const Verdict& own) {
  if (own.status == 0) {
    for (const TransportModule* transport : transports_) transport->finish();
    send("done");
  } else {
    report_failure(own.status, own.message);
  }
  while (true) pause();
}

void Rendezvous::watch() {
  WakingClock clock;
  const Activity& activity = this_process();
  int64_t progress = 0;
  for (double heard = 0, last_beat = 0;;) {
    pollfd event{socket_.descriptor(), POLLIN};
    poll(&event, 1, kPollMilliseconds);
    const double now = clock.now();
    const auto lines = socket_.receive();
    for (const std::string& line : lines.value_or(std::vector<std::string>())) {
      heard = now;
      obey(line);
    }
    if (!lines || now - heard > deadlines_.silence) {
      const std::string what =
          lines ? fmt::format(
                      "has been silent for {:g} s (--rank-timeout): it is stopped, or cut off",
                      deadlines_.silence)
                : "has died: it crashed or was killed, perhaps for lack of memory";
      const char* who = launch_.by == Launch::By::kWeft ? "the weft that started rank 0" : "rank 0";
      end_process_({1, fmt::format("{} at {} {}.", who, launch_.coordinator.host, what)},
                   speaks_ || rank() == 1);
    }
    if (now - last_beat >= kBeatSeconds) {
      const int64_t before = std::exchange(progress, activity.progress());
      send(fmt::format("beat {:d} {} {:d}", progress != before, activity.messages % INT32_MAX,
                       activity.is_waiting.load()));
      last_beat = now;
    }
  }
}

void Rendezvous::obey(std::string_view line) {
  const std::string_view word = take_word(line);
  if (word == "take") {
    const std::lock_guard lock(mutex_);
    if (std::ssize(taken_) < size()) taken_.emplace_back(line);
    taken_changed_.notify_one();
  } else if (word == "signal") {
    kill(getpid(), take_number(line) == SIGINT ? SIGINT : SIGTERM);
  } else if (word == "deny") {
    end_process_({2, fmt::format("rank {} was turned away at {}: {}", rank(),
                                 launch_.coordinator.text(), line)},
                 true);
  } else if (word == "end") {
    while (rank() == 0 && launch_.by != Launch::By::kWeft)
      pause();  // The coordinator's thread ends the process.
    end_process_({take_number(line), std::string(line)}, speaks_);
  }
}

}  // namespace weft
