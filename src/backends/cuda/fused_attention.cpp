#include "backends/cuda/fused_attention.h"

#include "core/error.h"
#include "core/log.h"

#ifdef WEFT_CUDNN
#include <cudnn_frontend.h>

#include <bit>
#include <map>
#include <utility>

namespace weft::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// A tensor's place in Problem::tensors, and one less than its id in the graph.
enum Role : uint8_t { kQ, kK, kV, kOut, kLogSums, kGradOut, kGradQ, kGradK, kGradV, kRoles };
constexpr int64_t kQueryLengthsId = 20;
constexpr int64_t kKeyLengthsId = 21;
constexpr int64_t kFirstOffsetsId = 30;

int64_t round_up_to_power(int64_t number, int64_t least) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(number, least)));
}

// A plan takes a second or so to compile, so ragged batches are rounded up to a few sizes.
struct Problem {
  Problem(const ops::Heads& given, const ops::Sequences& sequences, std::array<Tensor, kRoles> all)
      : heads(given), tensors(std::move(all)), dense(is_dense(sequences)) {
    count = dense ? sequences.count() : round_up_to_power(sequences.count(), 32);
    length = dense ? sequences.longest() : round_up_to_power(sequences.longest(), 1024);
    total = dense ? 0 : round_up_to_power(sequences.host.back(), 4096);
    if (heads.window >= length) heads.window = 0;
    if (dense || !tensors[kGradOut]) return;
    // In a ragged batch, cuDNN finds a gradient's sequences by its input's offsets, so the two need
    // one stride. It also sizes its sums for each query head by k's and v's, times the group.
    for (const auto& [in, grad] : {std::pair(kQ, kGradQ), {kK, kGradK}, {kV, kGradV}}) {
      if (tensors[in].stride == tensors[grad].stride && (in == kQ || heads.group() == 1)) continue;
      for (const Role role : {in, grad}) {
        staged.emplace_back(role, tensors[role]);
        tensors[role].stride = tensors[role].cols;
      }
    }
  }

  std::vector<int64_t> key() const {
    std::vector<int64_t> numbers = {
        heads.queries, heads.keys, heads.dim, heads.window, bits_as<int32_t>(heads.scale),
        count,         length,     total};
    for (const Tensor& tensor : tensors) numbers.push_back(tensor.stride);
    return numbers;
  }

  ops::Heads heads;
  std::array<Tensor, kRoles> tensors;
  // The tensors given for the roles that cuDNN gets without gaps, in the workspace.
  std::vector<std::pair<Role, Tensor>> staged;
  bool dense;
  int64_t count, length, total;
};

class GraphBuilder {
 public:
  explicit GraphBuilder(const Problem& problem) : p_(problem) {
    graph->set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (p_.tensors[kGradOut]) {
      auto options = masked(fe::graph::SDPA_backward_attributes());
      if (!p_.dense) options.set_max_total_seq_len_q(p_.total).set_max_total_seq_len_kv(p_.total);
      const auto [grad_q, grad_k, grad_v] = graph->sdpa_backward(
          input(kQ), input(kK), input(kV), input(kOut), input(kGradOut), input(kLogSums), options);
      describe(grad_q, kGradQ)->set_output(true);
      describe(grad_k, kGradK)->set_output(true);
      describe(grad_v, kGradV)->set_output(true);
    } else {
      const bool training = static_cast<bool>(p_.tensors[kLogSums]);
      const auto [out, log_sums] =
          graph->sdpa(input(kQ), input(kK), input(kV),
                      masked(fe::graph::SDPA_attributes()).set_generate_stats(training));
      describe(out, kOut)->set_output(true);
      if (training) describe(log_sums, kLogSums)->set_output(true);
    }
  }

  std::shared_ptr<fe::graph::Graph> graph = std::make_shared<fe::graph::Graph>();

 private:
  Node list(int64_t id, int64_t size, fe::DataType_t type) {
    return graph->tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_dim({size, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_data_type(type));
  }

  Node input(Role role) { return describe(graph->tensor(fe::graph::Tensor_attributes()), role); }

  // As [sequences, heads, positions, dim].
  Node describe(Node node, Role role) {
    const Tensor& tensor = p_.tensors[role];
    const int64_t dim = role == kLogSums ? 1 : p_.heads.dim;
    node->set_uid(role + 1)
        .set_dim({p_.count, tensor.cols / dim, p_.length, dim})
        .set_stride({p_.length * tensor.stride, dim, tensor.stride, 1});
    if (role == kLogSums) node->set_data_type(fe::DataType_t::FLOAT);
    if (role == kLogSums && p_.dense)
      node->set_stride({p_.length * tensor.stride, p_.length, 1, 1});
    if (!p_.dense)
      node->set_ragged_offset(list(kFirstOffsetsId + role, p_.count + 1, fe::DataType_t::INT64));
    return node;
  }

  template <class Options>
  Options masked(Options options) {
    options.set_attn_scale(p_.heads.scale).set_causal_mask(true);
    if (p_.heads.window > 0)
      options.set_diagonal_band_left_bound(static_cast<int>(p_.heads.window));
    if (p_.dense) return options;
    return options.set_padding_mask(true)
        .set_seq_len_q(list(kQueryLengthsId, p_.count, fe::DataType_t::INT32))
        .set_seq_len_kv(list(kKeyLengthsId, p_.count, fe::DataType_t::INT32));
  }

  const Problem& p_;
};

}  // namespace

struct FusedAttention::State {
  Device& device;
  Owned<cudnnHandle_t, cudnnDestroy> handle;
  std::map<std::vector<int64_t>, std::shared_ptr<fe::graph::Graph>> plans;  // Null if refused.
  bool has_refused = false;

  std::shared_ptr<fe::graph::Graph> plan(const Problem& problem) {
    if (!handle) {
      cudnnHandle_t created = nullptr;
      if (cudnnCreate(&created) != CUDNN_STATUS_SUCCESS) fail("cuDNN can't start. Reinstall it.");
      handle.reset(created);
      cudnnSetStream(created, device.stream());
    }
    auto graph = GraphBuilder(problem).graph;
    fe::error_t status = graph->build(handle.get(), {fe::HeurMode_t::A});
    if (status.is_good()) return graph;
    if (!std::exchange(has_refused, true)) {
      const std::string reason = status.get_message();
      note("cuDNN has no plan for this attention, so a slower kernel takes over: {:.200}",
           reason.substr(0, reason.find('\n')));
    }
    return nullptr;
  }

  bool run(Problem problem, const ops::Sequences& sequences) {
    if (problem.tensors[kQ].dtype != DType::kBF16) return false;
    const auto [entry, is_new] = plans.try_emplace(problem.key());
    if (is_new) entry->second = plan(problem);
    if (!entry->second) return false;

    RaggedTables tables{problem.count, round_up(problem.count + 1, 32)};
    const int64_t table_bytes = problem.dense ? 0 : (kRoles + 1) * tables.pitch * 8;
    int64_t own_bytes = table_bytes;
    for (const auto& [role, given] : problem.staged) own_bytes += round_up(given.bytes(), 256);
    std::byte* workspace = device.workspace(own_bytes + entry->second->get_workspace_size());
    for (std::byte* room = workspace + table_bytes; const auto& [role, given] : problem.staged) {
      problem.tensors[role].memory = Memory(Memory(), room);
      room += round_up(given.bytes(), 256);
      if (role < kGradQ) execute(device, ops::Copy{given, problem.tensors[role]});
    }
    tables.offsets = reinterpret_cast<int64_t*>(workspace);
    tables.lengths = reinterpret_cast<int32_t*>(tables.offsets + kRoles * tables.pitch);
    std::unordered_map<int64_t, void*> pointers;
    for (int64_t role = 0; role < kRoles; ++role) {
      if (!problem.tensors[role]) continue;
      pointers[role + 1] = problem.tensors[role].data();
      tables.strides[role] = problem.tensors[role].stride;
      if (!problem.dense) pointers[kFirstOffsetsId + role] = tables.offsets + role * tables.pitch;
    }
    if (!problem.dense) {
      pointers[kQueryLengthsId] = pointers[kKeyLengthsId] = tables.lengths;
      fill_ragged_tables(device, sequences, tables);
    }
    fe::error_t status = entry->second->execute(handle.get(), pointers, workspace + own_bytes);
    if (status.is_bad()) fail("cuDNN failed in attention: {}", status.get_message());
    for (const auto& [role, given] : problem.staged) {
      if (role >= kGradQ) execute(device, ops::Copy{problem.tensors[role], given});
    }
    return true;
  }
};

FusedAttention::FusedAttention(Device& device) : state_(new State{device}) {}

bool FusedAttention::run(const ops::Attention& op) {
  return state_->run({op.heads, op.sequences, {op.q, op.k, op.v, op.out, op.log_sums}},
                     op.sequences);
}

bool FusedAttention::run(const ops::AttentionBackward& op) {
  return state_->run(
      {op.heads,
       op.sequences,
       {op.q, op.k, op.v, op.out, op.log_sums, op.grad_out, op.grad_q, op.grad_k, op.grad_v}},
      op.sequences);
}

#else
namespace weft::cuda {

struct FusedAttention::State {};

FusedAttention::FusedAttention(Device& /*device*/) {}

bool FusedAttention::run(const ops::Attention& /*op*/) {
  note_once("weft was built without cuDNN, so a slower attention kernel takes over");
  return false;
}

bool FusedAttention::run(const ops::AttentionBackward& /*op*/) { return false; }

#endif

FusedAttention::~FusedAttention() = default;

}  // namespace weft::cuda
