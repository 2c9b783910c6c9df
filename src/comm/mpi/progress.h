#pragma once

#include <mpi.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace weft::mpi {

void check(int status, const char* doing);

// A message, as rounds of non-blocking calls. A round begins when the one before it has ended.
struct Task {
  using Round = std::function<void(std::vector<MPI_Request>& requests)>;
  std::deque<Round> rounds;
  std::vector<MPI_Request> requests;
  bool done = false;
};

// MPI moves data only while it is being called. A thread that waits for a task makes those calls
// itself. At other times a mostly sleeping background thread does, so messages overlap with compute
// without taking a core from it. Each communicator runs its tasks one at a time, in order.
class Progress {
 public:
  Progress();
  ~Progress();

  // `task` must stay where it is until wait() has returned or thrown.
  void start(MPI_Comm comm, Task& task);
  void wait(const Task& task);
  // Returns the lock that any call to MPI needs. It first waits for all tasks, since the caller may
  // block.
  std::unique_lock<std::mutex> exclusive();

 private:
  bool advance();  // Returns whether any round finished.
  void advance_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);

  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<MPI_Comm, std::deque<Task*>> queues_;  // None is empty.
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread background_;
};

}  // namespace weft::mpi
