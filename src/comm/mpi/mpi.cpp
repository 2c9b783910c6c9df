#include <algorithm>
#include <utility>

#include "comm/mpi/rounds.h"
#include "comm/staging.h"
#include "comm/transport.h"
#include "core/error.h"

namespace weft::mpi {
namespace {

Progress* engine = nullptr;  // Exists between MPI_Init and MPI_Finalize.

Progress& progress() {
  if (engine != nullptr) return *engine;
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "starting");
  if (provided < MPI_THREAD_SERIALIZED) fail("this MPI has no support for threads. Use Open MPI.");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  return *(engine = new Progress);
}

class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(MPI_Comm comm, int rank, int size, Backend& backend)
      : Communicator(rank, size), comm_(comm), backend_(backend) {}

  std::unique_ptr<Request> start(comm::Message message) override {
    return std::make_unique<Transit>(*this, std::move(message));
  }

  void sum_on_host(std::span<double> values) override {
    Task task{{[&](std::vector<MPI_Request>& requests) {
      check(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE,
                           MPI_SUM, comm_, &requests.emplace_back()),
            "starting a sum");
    }}};
    progress().start(comm_, task);
    progress().wait(task);
  }

  // MPI frees the groups when it finishes.
  std::unique_ptr<Communicator> split(const std::vector<int>& members) override {
    const auto lock = progress().exclusive();
    MPI_Comm group{};
    check(MPI_Comm_split(comm_, members.front(), rank(), &group), "making a group");
    return std::make_unique<MpiCommunicator>(
        group, std::ranges::find(members, rank()) - members.begin(), members.size(), backend_);
  }

 private:
  class Transit : public Request {
   public:
    Transit(const MpiCommunicator& group, comm::Message message)
        : given_(std::move(message)), on_host_(given_), staging_{group.backend_} {
      if (!group.backend_.info().uses_host_memory) std::visit(staging_, on_host_);
      task_.rounds = rounds_of(on_host_, group.comm_, group.rank(), group.size());
      progress().start(group.comm_, task_);
    }
    ~Transit() override {
      try {
        progress().wait(task_);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next wait throws it again.
      }
    }

    void wait() override {
      progress().wait(task_);
      staging_.deliver();
    }

   private:
    comm::Message given_, on_host_;
    Staging staging_;
    Task task_;
  };

  MPI_Comm comm_;
  Backend& backend_;
};

std::unique_ptr<Communicator> connect(Peers& peers, Backend& backend) {
  const auto lock = progress().exclusive();
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (rank != peers.rank() || size != peers.size()) {
    refuse(
        "MPI takes rank {} of {} for rank {} of {}. Use the mpirun of the MPI that weft was built "
        "with, or srun --mpi=pmix.",
        peers.rank(), peers.size(), rank, size);
  }
  return std::make_unique<MpiCommunicator>(MPI_COMM_WORLD, rank, size, backend);
}

void finish() {
  if (engine == nullptr) return;
  delete std::exchange(engine, nullptr);
  MPI_Finalize();
}

std::string broadcast(std::string text) {
  const auto lock = progress().exclusive();
  int size = static_cast<int>(text.size());
  check(MPI_Bcast(&size, 1, MPI_INT, 0, MPI_COMM_WORLD), "finding rank 0");
  text.resize(size);
  check(MPI_Bcast(text.data(), size, MPI_CHAR, 0, MPI_COMM_WORLD), "finding rank 0");
  return text;
}

}  // namespace
}  // namespace weft::mpi

const weft::TransportModule* weft_transport_module() {
  using namespace weft::mpi;
  static constexpr weft::TransportModule kModule = {connect, finish, broadcast};
  return &kModule;
}
