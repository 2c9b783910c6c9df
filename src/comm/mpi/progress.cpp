#include "comm/mpi/progress.h"

#include "core/error.h"
#include "core/units.h"

namespace weft::mpi {
namespace {

using namespace std::chrono_literals;

constexpr auto kBackgroundNap = 1ms;
// A waiting thread spins while messages make progress. Otherwise it sleeps, to leave its core to
// the rank that it waits for.
constexpr double kSpinSeconds = 200e-6;
constexpr auto kWaitingNap = 20us;

}  // namespace

void check(int status, const char* doing) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("MPI failed while {}: {}.", doing, text);
}

Progress::Progress()
    : background_([this] {
        std::unique_lock lock(mutex_);
        while (true) {
          wake_.wait(lock, [&] { return stopping_ || !queues_.empty(); });
          if (wake_.wait_for(lock, kBackgroundNap, [&] { return stopping_; })) return;
          advance();
        }
      }) {}

Progress::~Progress() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  background_.join();
}

void Progress::start(MPI_Comm comm, Task& task) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;  // wait() throws it.
  queues_[comm].push_back(&task);
  advance();
  wake_.notify_one();
}

void Progress::wait(const Task& task) {
  std::unique_lock lock(mutex_);
  advance_until(lock, [&] { return task.done; });
}

std::unique_lock<std::mutex> Progress::exclusive() {
  std::unique_lock lock(mutex_);
  advance_until(lock, [&] { return queues_.empty(); });
  return lock;
}

void Progress::advance_until(std::unique_lock<std::mutex>& lock,
                             const std::function<bool()>& ready) {
  for (Stopwatch idle; !ready();) {
    if (failure_) std::rethrow_exception(failure_);
    if (advance()) idle = {};
    if (idle.seconds() < kSpinSeconds) continue;
    lock.unlock();
    std::this_thread::sleep_for(kWaitingNap);
    lock.lock();
  }
}

bool Progress::advance() {
  bool moved = false;
  try {
    for (auto& [comm, queue] : queues_) {
      while (!queue.empty()) {
        Task& task = *queue.front();
        int ended = 0;
        check(MPI_Testall(static_cast<int>(task.requests.size()), task.requests.data(), &ended,
                          MPI_STATUSES_IGNORE),
              "passing a message");
        if (ended == 0) break;
        moved = true;
        task.requests.clear();
        if (task.rounds.empty()) {
          task.done = true;
          queue.pop_front();
        } else {
          task.rounds.front()(task.requests);
          task.rounds.pop_front();
        }
      }
    }
    std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
  } catch (...) {
    failure_ = std::current_exception();
    queues_.clear();
  }
  return moved;
}

}  // namespace weft::mpi
