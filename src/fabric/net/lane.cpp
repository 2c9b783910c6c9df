#include "fabric/net/lane.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "fabric/discovery/host.h"

namespace weft::fabric {
namespace {

using namespace std::chrono_literals;

constexpr auto kLinger = 2ms;        // A lane's thread stays awake this long for more work.
constexpr auto kSpinLimit = 1000ms;  // After this long with work that doesn't finish, it naps.
constexpr auto kNap = 50us;
constexpr uint64_t kUnusedTag = tag_of(0, 0, 1);

// Before 2.2, libfabric's tcp needs a different key for each registration.
uint64_t next_key(size_t key_bytes) {
  static std::atomic<uint64_t> count;
  return key_bytes < 8 ? ++count % (uint64_t{1} << 8 * key_bytes) : ++count;
}

}  // namespace

Lane::Lane(const Domain& domain, bool has_thread) : domain_(domain), own_(domain) {
  // rxm frees its table of connections with the last of them, and then crashes if a receive meets a
  // large message that a dead peer had begun. Trying to send opens one that stays: to this lane.
  if (std::string_view(domain.info.fabric_attr->prov_name) == "tcp;ofi_rxm") {
    fi_tinject(own_.endpoint.get(), nullptr, 0, reach(address()), kUnusedTag);
  }
  if (has_thread) thread_ = std::thread([this] { work(); });
}

Lane::~Lane() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(inbox_mutex_);
    stopping_ = true;
  }
  inbox_filled_.notify_one();
  thread_.join();
}

fi_addr_t Lane::reach(const Address& peer) {
  const std::lock_guard lock(mutex_);
  if (const auto known = known_.find(peer); known != known_.end()) return known->second;
  fi_addr_t reached = FI_ADDR_NOTAVAIL;
  // Some addresses are strings, which must be NUL-terminated.
  if (peer.back() != 0 ||
      fi_av_insert(own_.peers.get(), peer.data(), 1, &reached, 0, nullptr) != 1) {
    refuse("{} can't use a peer's address.", domain_.info.fabric_attr->prov_name);
  }
  return known_[peer] = reached;
}

std::string Lane::spell(const Address& peer) const {
  char text[128] = "";
  size_t room = sizeof text - 1;
  fi_av_straddr(own_.peers.get(), peer.data(), text, &room);
  return text;
}

Owned<fid_mr> Lane::register_buffer(const Buffer& buffer) {
  const fi_domain_attr& rules = *domain_.info.domain_attr;
  if (buffer.bytes == 0 || (!buffer.on_gpu && (rules.mr_mode & FI_MR_LOCAL) == 0)) return nullptr;
  const iovec range = {buffer.data, buffer.bytes};
  const DmaBuf file = {buffer.dma_buf, buffer.dma_buf_offset, buffer.bytes,
                       buffer.data - buffer.dma_buf_offset};
  const bool by_file = buffer.dma_buf >= 0;
  Roomy<fi_mr_attr> attributes{};
  attributes.mr_iov = by_file ? reinterpret_cast<const iovec*>(&file) : &range;
  attributes.iov_count = 1;
  attributes.access = FI_SEND | FI_RECV;
  if ((domain_.info.caps & FI_RMA) != 0) {  // A flush reads from the GPU to the host.
    attributes.access |= buffer.on_gpu ? FI_REMOTE_READ : FI_READ;
  }
  if (buffer.on_gpu) {
    attributes.iface = FI_HMEM_CUDA;
    attributes.device.cuda = gpu_that_holds(buffer.data);
  }
  const std::string doing = fmt::format("registering {} bytes (see ulimit -l)", buffer.bytes);
  Owned<fid_mr> region = make_owned<fid_mr>(doing, [&](auto made) {
    int status = -FI_ENOKEY;  // Short keys wrap around.
    for (int tries = 0; status == -FI_ENOKEY && tries < 1 << 16; ++tries) {
      attributes.requested_key = next_key(rules.mr_key_size);
      status =
          fi_mr_regattr(domain_.domain.get(), &attributes, by_file ? kRegisterDmaBuf : 0, made);
    }
    return status;
  });
  if ((rules.mr_mode & FI_MR_ENDPOINT) != 0) {
    const std::lock_guard lock(mutex_);
    check(own_.endpoint ? fi_mr_bind(region.get(), &own_.endpoint->fid, 0) : -FI_ESHUTDOWN, doing);
    check(fi_mr_enable(region.get()), doing);
  }
  return region;
}

uint64_t Lane::remote_address(const Buffer& registered, const void* data) const {
  const bool is_virtual = (domain_.info.domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  return is_virtual ? reinterpret_cast<uint64_t>(data)
                    : static_cast<const char*>(data) - registered.data;
}

void Lane::submit(Operation& operation, const Transfer& transfer) {
  operation.transfer = transfer;
  operation.lane = this;
  operation.pending.store(true, std::memory_order_relaxed);
  if (thread_.joinable()) {
    {
      const std::lock_guard lock(inbox_mutex_);
      inbox_.push_back(&operation);
    }
    inbox_filled_.notify_one();
    return;
  }
  const std::lock_guard lock(mutex_);
  ++unfinished_;
  if (!backlog_.empty() || !try_post(operation)) backlog_.push_back(&operation);
}

bool Lane::try_post(Operation& operation) {
  const Transfer& t = operation.transfer;
  fid_ep* endpoint = own_.endpoint.get();
  ssize_t status = 0;
  if (endpoint == nullptr) {
    status = -FI_ESHUTDOWN;
  } else if (t.completion_data) {
    status = fi_tsenddata(endpoint, t.data, t.bytes, t.descriptor, *t.completion_data, t.peer,
                          t.tag, &operation);
  } else if (t.kind == Transfer::Kind::kSend) {
    status = fi_tsend(endpoint, t.data, t.bytes, t.descriptor, t.peer, t.tag, &operation);
  } else if (t.kind == Transfer::Kind::kReceive) {
    status = fi_trecv(endpoint, t.data, t.bytes, t.descriptor, t.peer, t.tag, 0, &operation);
  } else {
    status = fi_read(endpoint, t.data, t.bytes, t.descriptor, t.peer, t.remote_address,
                     t.remote_key, &operation);
  }
  if (status != 0 && status != -FI_EAGAIN) finish(operation, -status);
  return status != -FI_EAGAIN;
}

// Each peer's operations go in order, but a peer that is slow to answer holds up no other.
void Lane::post_backlog() {
  std::vector<fi_addr_t> busy;
  std::erase_if(backlog_, [&](Operation* operation) {
    const fi_addr_t peer = operation->transfer.peer;
    if (std::ranges::find(busy, peer) != busy.end()) return false;
    if (try_post(*operation)) return true;
    busy.push_back(peer);
    return false;
  });
}

void Lane::poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !own_.endpoint) return;
  read_completions();
  if (!backlog_.empty()) post_backlog();
}

void Lane::look() {
  const std::lock_guard lock(mutex_);
  if (own_.endpoint) read_completions();
}

bool Lane::read_completions() {
  fi_cq_tagged_entry entries[16];
  const ssize_t count = fi_cq_read(own_.completions.get(), entries, std::size(entries));
  for (ssize_t i = 0; i < count; ++i) {
    auto& operation = *static_cast<Operation*>(entries[i].op_context);
    if (operation.transfer.kind == Transfer::Kind::kReceive) {
      operation.transfer.bytes = entries[i].len;
      if ((entries[i].flags & FI_REMOTE_CQ_DATA) != 0)
        operation.transfer.completion_data = entries[i].data;
    }
    finish(operation, 0);
  }
  if (count == -FI_EAVAIL) {
    Roomy<fi_cq_err_entry> failure{};
    if (fi_cq_readerr(own_.completions.get(), &failure, 0) != 1) return false;
    // Some of rxm's errors name one of its own buffers. The operation that they concern will time
    // out instead.
    auto* operation = static_cast<Operation*>(failure.op_context);
    if (operation != nullptr && operation->lane == this) {
      finish(*operation, failure.err != 0 ? std::abs(failure.err) : FI_EOTHER);
    }
  }
  return count > 0;
}

void Lane::finish(Operation& operation, int error) {
  --unfinished_;
  operation.error = error;
  operation.pending.store(false, std::memory_order_release);
}

void Lane::withdraw(Operation& operation) {
  const std::lock_guard lock(mutex_);
  take_inbox();
  if (!operation.is_pending()) return;
  if (std::erase(backlog_, &operation) > 0 || !own_.endpoint) {
    finish(operation, FI_ECANCELED);
  } else if (operation.transfer.kind == Transfer::Kind::kReceive) {
    fi_cancel(&own_.endpoint->fid, &operation);
  }
}

void Lane::shut() {
  const std::lock_guard lock(mutex_);
  own_.endpoint.reset();
  take_inbox();
  post_backlog();  // Each fails at once.
}

bool Lane::take_inbox() {
  const std::lock_guard lock(inbox_mutex_);
  if (inbox_.empty()) return false;
  unfinished_ += std::ssize(inbox_);
  backlog_.insert(backlog_.end(), inbox_.begin(), inbox_.end());
  inbox_.clear();
  return true;
}

void Lane::work() {
  using Clock = std::chrono::steady_clock;
  for (auto last_change = Clock::now(); !stopping_; std::this_thread::yield()) {
    std::unique_lock lock(mutex_);
    bool changed = take_inbox();
    post_backlog();
    changed |= own_.endpoint && read_completions();
    const bool has_work = own_.endpoint && unfinished_ > 0;
    lock.unlock();

    if (changed) last_change = Clock::now();
    if (Clock::now() - last_change < (has_work ? kSpinLimit : kLinger)) continue;
    std::unique_lock inbox_lock(inbox_mutex_);
    inbox_filled_.wait_for(inbox_lock, has_work ? kNap : 1h,
                           [&] { return stopping_ || !inbox_.empty(); });
  }
}

}  // namespace weft::fabric
