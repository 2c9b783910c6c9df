// Communicators and their streams last as long as the process: freeing one waits for other ranks,
// which after a failure may never come.

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "comm/transport.h"
#include "core/error.h"

namespace weft::nccl {
namespace {

constexpr size_t kHostSumCount = 8192;  // Doubles at a time.

std::string describe(ncclResult_t status, const char* doing) {
  return fmt::format("NCCL failed while {}: {} ({}). NCCL_DEBUG=WARN shows more.", doing,
                     ncclGetErrorString(status), ncclGetLastError(nullptr));
}

void check(ncclResult_t status, const char* doing) {
  if (status != ncclSuccess) throw Error(describe(status, doing));
}

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}.", doing, cudaGetErrorString(status));
}

// NCCL doesn't end a kernel whose connection has broken; the error has to be polled for.
class Monitor {
 public:
  explicit Monitor(Peers& peers) {
    std::thread([this, &peers] {
      ncclResult_t status = ncclSuccess;
      while (status == ncclSuccess || status == ncclInProgress) {
        std::this_thread::sleep_for(std::chrono::seconds(1));
        status = first_error();
      }
      peers.report_failure(1, describe(status, "passing a message"));
    }).detach();
  }

  void add(ncclComm_t comm) {
    const std::lock_guard lock(mutex_);
    comms_.push_back(comm);
  }

 private:
  ncclResult_t first_error() {
    const std::lock_guard lock(mutex_);
    ncclResult_t status = ncclSuccess;
    for (ncclComm_t comm : comms_) {
      if (status == ncclSuccess) ncclCommGetAsyncError(comm, &status);
    }
    return status;
  }

  std::mutex mutex_;
  std::vector<ncclComm_t> comms_;
};

// An NCCL communicator, and the stream that it alone uses.
struct Lane {
  Lane(ncclComm_t made, Monitor& watcher) : comm(made), monitor(watcher) {
    int lowest = 0;
    int highest = 0;  // High priority, so that messages don't wait for a long matmul's last block.
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "making a stream");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "making a stream");
    monitor.add(comm);
  }

  Lane split(int color, int key) const {
    // NCCL can only split an idle communicator.
    check(cudaStreamSynchronize(stream), "making a group");
    ncclComm_t part = nullptr;
    check(ncclCommSplit(comm, color, key, &part, nullptr), "making a group");
    return {part, monitor};
  }

  ncclComm_t comm;
  Monitor& monitor;
  cudaStream_t stream = nullptr;
};

ncclDataType_t summed_type(const Tensor& tensor) {
  if (tensor.dtype == DType::kF32) return ncclFloat32;
  if (tensor.dtype != DType::kBF16) fail("ranks can't sum {}", name_of(tensor.dtype));
  return ncclBfloat16;
}

struct Enqueue {
  ncclComm_t comm;
  cudaStream_t stream;

  void operator()(const comm::AllReduce& m) const {
    if (m.values.size() == 0) return;
    check(ncclAllReduce(m.values.data(), m.values.data(), m.values.size(), summed_type(m.values),
                        ncclSum, comm, stream),
          "starting a sum");
  }
  void operator()(const comm::AllGather& m) const {
    if (m.part.size() == 0) return;
    check(ncclAllGather(m.part.data(), m.whole.data(), m.part.bytes(), ncclUint8, comm, stream),
          "starting an all-gather");
  }
  void operator()(const comm::ReduceScatter& m) const {
    if (m.part.size() == 0) return;
    check(ncclReduceScatter(m.whole.data(), m.part.data(), m.part.size(), summed_type(m.part),
                            ncclSum, comm, stream),
          "starting a sum");
  }
  void operator()(const comm::Exchange& m) const {
    const auto post = [&](const std::vector<comm::Exchange::Transfer>& transfers, auto call) {
      for (const auto& [peer, values] : transfers) {
        if (values.size() == 0) continue;
        check(call(values.data(), values.bytes(), ncclUint8, peer, comm, stream),
              "starting a transfer");
      }
    };
    check(ncclGroupStart(), "starting a transfer");
    post(m.sends, ncclSend);
    post(m.receives, ncclRecv);
    check(ncclGroupEnd(), "starting a transfer");
  }
};

class Transit : public Communicator::Request {
 public:
  Transit(comm::Message message, const Lane& lane, cudaStream_t compute)
      : message_(std::move(message)), compute_(compute) {
    // A wait sees the event as it was last recorded, so one event serves both directions.
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "making an event");
    check(cudaEventRecord(event_, compute), "ordering a message");
    check(cudaStreamWaitEvent(lane.stream, event_, 0), "ordering a message");
    std::visit(Enqueue{lane.comm, lane.stream}, message_);
    check(cudaEventRecord(event_, lane.stream), "ordering a message");
  }
  ~Transit() override {
    if (!awaited_) cudaStreamWaitEvent(compute_, event_, 0);  // The memory is about to be reused.
    cudaEventDestroy(event_);
  }

  void wait() override {
    awaited_ = true;
    check(cudaStreamWaitEvent(compute_, event_, 0), "ordering a message");
  }

 private:
  comm::Message message_;
  cudaStream_t compute_;
  cudaEvent_t event_ = nullptr;
  bool awaited_ = false;
};

class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(const Lane& lane, int rank, int size, cudaStream_t compute)
      : Communicator(rank, size), lane_(lane), compute_(compute) {}

  std::unique_ptr<Request> start(comm::Message message) override {
    return std::make_unique<Transit>(std::move(message), lane_, compute_);
  }

  // NCCL runs a communicator's messages in order, and those of `lane_` wait for the computation, so
  // these sums have a communicator of their own.
  void sum_on_host(std::span<double> values) override {
    if (!host_lane_) {
      host_lane_.emplace(lane_.split(0, rank()));
      check(cudaMalloc(&sums_, kHostSumCount * sizeof(double)), "allocating");
    }
    cudaStream_t stream = host_lane_->stream;
    for (size_t at = 0; at < values.size(); at += kHostSumCount) {
      const std::span piece = values.subspan(at, std::min(kHostSumCount, values.size() - at));
      check(
          cudaMemcpyAsync(sums_, piece.data(), piece.size_bytes(), cudaMemcpyHostToDevice, stream),
          "summing");
      check(
          ncclAllReduce(sums_, sums_, piece.size(), ncclFloat64, ncclSum, host_lane_->comm, stream),
          "summing");
      check(cudaStreamSynchronize(stream), "summing");
      check(
          cudaMemcpyAsync(piece.data(), sums_, piece.size_bytes(), cudaMemcpyDeviceToHost, stream),
          "summing");
      check(cudaStreamSynchronize(stream), "summing");
    }
  }

  std::unique_ptr<Communicator> split(const std::vector<int>& members) override {
    return std::make_unique<NcclCommunicator>(lane_.split(members.front(), rank()),
                                              std::ranges::find(members, rank()) - members.begin(),
                                              members.size(), compute_);
  }

 private:
  Lane lane_;
  cudaStream_t compute_;
  std::optional<Lane> host_lane_;
  void* sums_ = nullptr;
};

std::string to_hex(std::span<const char> bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

// NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
void allow_shared_gpus(Peers& peers, int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "asking about the device");
  const std::vector<std::string> gpus = peers.gather(to_hex(properties.uuid.bytes));
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  const std::vector<std::string> hosts = peers.gather(host);
  if (std::ssize(std::set(gpus.begin(), gpus.end())) == peers.size()) return;
  setenv("NCCL_HOSTID", fmt::format("weft-rank-{}", peers.rank()).c_str(), 1);
  if (std::ranges::count(hosts, host) == peers.size()) setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}

std::unique_ptr<Communicator> connect(Peers& peers, Backend& backend) {
  const std::string& name = backend.info().name;
  const int device = std::stoi(name.substr(name.find(':') + 1));
  check(cudaSetDevice(device), "opening the device");
  allow_shared_gpus(peers, device);
  // Communicators that run at once can deadlock unless every GPU starts their kernels in one order.
  // All ranks give their messages in one order, and this makes NCCL 2.26 or later keep to it.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);

  ncclUniqueId id{};
  if (peers.rank() == 0) check(ncclGetUniqueId(&id), "starting");
  const std::string hex = peers.gather(peers.rank() == 0 ? to_hex(id.internal) : "").front();
  for (size_t i = 0; i < sizeof id.internal; ++i) {
    id.internal[i] = static_cast<char>(std::stoi(hex.substr(2 * i, 2), nullptr, 16));
  }
  ncclComm_t world = nullptr;
  check(ncclCommInitRank(&world, peers.size(), id, peers.rank()), "starting");
  static auto* const kMonitor = new Monitor(peers);
  return std::make_unique<NcclCommunicator>(Lane(world, *kMonitor), peers.rank(), peers.size(),
                                            static_cast<cudaStream_t>(backend.native_queue()));
}

void finish() { cudaDeviceSynchronize(); }

}  // namespace
}  // namespace weft::nccl

const weft::TransportModule* weft_transport_module() {
  static constexpr weft::TransportModule kModule = {weft::nccl::connect, weft::nccl::finish,
                                                    nullptr};
  return &kModule;
}
