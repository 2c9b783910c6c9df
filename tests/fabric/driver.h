#pragma once

// Drives the network plugin as NCCL does, and libfabric bare, between two processes on loopback.

#include <dlfcn.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <functional>
#include <mutex>
#include <thread>

#include "fabric/discovery/survey.h"
#include "fabric/net/wire.h"

namespace weft::fabric::driver {

// A path from the folder above this program's.
inline std::string in_build(std::string_view path) {
  char program[4096] = "";
  if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) fail("no /proc");
  const std::string_view name = program;
  return fmt::format("{}/../{}", name.substr(0, name.rfind('/')), path);
}

template <class T>
T& symbol_in(const std::string& library, const char* name) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* found = loaded != nullptr ? dlsym(loaded, name) : nullptr;
  if (found == nullptr) fail("{}", dlerror());
  return *static_cast<T*>(found);
}

// One of the two processes, with its line to the other, which stands for NCCL's bootstrap.
struct Side {
  template <class T>
  T swap(const T& own) const {
    T other;
    if (::send(line, &own, sizeof own, MSG_NOSIGNAL) != sizeof own ||
        recv(line, &other, sizeof other, MSG_WAITALL) != sizeof other) {
      fail("the other process has gone");
    }
    return other;
  }
  void meet() const { swap(char{}); }

  bool is_first;
  int line;
};

using Variables = std::vector<std::pair<const char*, std::string>>;

// Runs `work` in two new processes, each of which exits with what it returns. Gives the statuses.
inline std::array<int, 2> run_pair(const Variables& variables,
                                   const std::function<int(Side)>& work) {
  constexpr int kMostSeconds = 120;  // So that a hang fails.
  int lines[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, lines) != 0) fail("no socket pair");
  std::fflush(nullptr);
  std::array<pid_t, 2> children{};
  for (const int i : {0, 1}) {
    children[i] = fork();
    if (children[i] < 0) fail("no process");
    if (children[i] > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(kMostSeconds);
    close(lines[1 - i]);
    setenv("WEFT_NET_INTERFACES", "=lo,shm", 1);
    for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
    int status = 1;
    try {
      status = work({i == 0, lines[i]});
    } catch (const std::exception& error) {
      fmt::print(stderr, "process {}: {}\n", i, error.what());
    }
    std::exit(status);
  }
  std::array<int, 2> statuses{};
  for (const int line : lines) close(line);
  for (const int i : {0, 1}) waitpid(children[i], &statuses[i], 0);
  for (const pid_t child : children) {  // What shm leaves of a process that was killed.
    for (int i = 0; i < 16; ++i)
      unlink(fmt::format("/dev/shm/{}:{}:{}", child, getuid(), i).c_str());
  }
  return statuses;
}

// What the plugin has warned of.
class Warnings {
 public:
  static void log(nccl::LogLevel level, unsigned long /*topics*/, const char* /*file*/,
                  int /*line*/, const char* format, ...) {
    if (level != nccl::LogLevel::kWarn) return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const std::lock_guard lock(mutex_);
    text_ += fmt::format("{}\n", text);
  }
  static std::string all() {
    const std::lock_guard lock(mutex_);
    return text_;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::string text_;
};

inline void require(nccl::Result result) {
  if (result != nccl::Result::kSuccess)
    fail("result {}: {}", static_cast<int>(result), Warnings::all());
}

template <class Net>
const Net& net_plugin(const char* symbol) {
  return symbol_in<const Net>(in_build("lib/weft/libnccl-net-weft.so"), symbol);
}

using HandleBytes = std::array<char, nccl::kHandleBytes>;

// A connection each way.
struct Duplex {
  void* out = nullptr;
  void* in = nullptr;
};

// Retries both calls in turn on one thread, so it would hang if either blocked.
inline Duplex connect_and_accept(const auto& connect, const auto& accept) {
  for (Duplex made;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    if (made.out == nullptr) require(connect(&made.out));
    if (made.in == nullptr) require(accept(&made.in));
    if (made.out != nullptr && made.in != nullptr) return made;
  }
}

// One NCCL communicator's use of v11.
struct Session {
  Session() { require(net.init(&context, 1, nullptr, Warnings::log, nullptr)); }
  Session(const Session&) = delete;
  ~Session() { net.finalize(context); }

  Duplex join(const Side& side) const {
    HandleBytes handle;
    void* listener = nullptr;
    require(net.listen(context, 0, handle.data(), &listener));
    handle = side.swap(handle);
    const Duplex made = connect_and_accept(
        [&](void** out) { return net.connect(context, 0, handle.data(), out, nullptr); },
        [&](void** in) { return net.accept(listener, in, nullptr); });
    require(net.finishing.close_listener(listener));
    return made;
  }
  void close(const Duplex& duplex) const {
    require(net.finishing.close_send(duplex.out));
    require(net.finishing.close_receive(duplex.in));
  }
  void* send(void* connection, void* data, size_t bytes, void* memory) const {
    void* request = nullptr;
    require(net.send(connection, data, bytes, 0, memory, nullptr, &request));
    return request;
  }
  void* receive(void* connection, void* data, size_t room, void* memory) const {
    void* request = nullptr;
    int tag = 0;
    require(net.receive(connection, 1, &data, &room, &tag, &memory, nullptr, &request));
    return request;
  }

  const nccl::NetV11& net = net_plugin<nccl::NetV11>("ncclNetPlugin_v11");
  void* context = nullptr;
};

// An endpoint on the link that the plugin would use, with nothing of the plugin's.
class Bare {
 public:
  const Address& address() const { return own_.address; }
  void aim_at(const Address& peer) {
    check(fi_av_insert(own_.peers.get(), peer.data(), 1, &peer_, 0, nullptr) - 1, "reaching");
  }
  void send(const void* data, size_t bytes) {
    post([&](void* context) {
      return fi_tsend(own_.endpoint.get(), data, bytes, nullptr, peer_, 0, context);
    });
  }
  void receive(void* data, size_t room) {
    post([&](void* context) {
      return fi_trecv(own_.endpoint.get(), data, room, nullptr, FI_ADDR_UNSPEC, 0, 0, context);
    });
  }
  void wait_until_pending(int most) {
    while (pending_ > most) poll();
  }

 private:
  void post(const auto& call) {
    void* context = &contexts_[posted_++ % std::size(contexts_)];
    ssize_t status = 0;
    while ((status = call(context)) == -FI_EAGAIN) poll();
    check(status, "posting");
    ++pending_;
  }
  void poll() {
    fi_cq_tagged_entry entries[16];
    const ssize_t count = fi_cq_read(own_.completions.get(), entries, std::size(entries));
    if (count == -FI_EAGAIN) return;
    check(count, "polling");
    pending_ -= count;
  }

  Survey survey_;
  Domain domain_{survey_.info(survey_.adapters()[0].offers[0])};
  Endpoint own_{domain_};
  fi_addr_t peer_ = 0;
  fi_context2 contexts_[64]{};
  size_t posted_ = 0;
  int pending_ = 0;
};

}  // namespace weft::fabric::driver
