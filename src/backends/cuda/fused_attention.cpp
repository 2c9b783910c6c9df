#include "backends/cuda/fused_attention.h"

#include "backends/cuda/attention_layouts.h"
#include "core/error.h"
#include "core/log.h"

#ifdef WEFT_CUDNN
#include <cudnn_frontend.h>

#include <map>
#include <utility>

namespace weft::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// A tensor's place in Problem::tensors, and one less than its id in the graph.
enum Role : uint8_t { kQ, kK, kV, kOut, kLse, kGradOut, kGradQ, kGradK, kGradV, kRoles };
constexpr int64_t kQueryLengthsId = 20;
constexpr int64_t kKeyLengthsId = 21;
constexpr int64_t kFirstOffsetsId = 30;

using Tensors = std::array<Tensor, kRoles>;

bool is_result(const Tensors& tensors, int role) {
  return role >= (tensors[kGradOut] ? kGradQ : kOut);
}

enum class Layout : uint8_t {
  kDense,   // The sequences have one length.
  kRagged,  // They lie end to end, and tables give their starts and lengths.
  kPadded,  // They lie a fixed way apart, and a table gives their lengths.
};

// One call of cuDNN.
struct Problem {
  ops::Heads heads;
  Tensors tensors;
  Layout layout;
  int64_t count, length;  // Of the sequences, at most.
  int64_t total = 0;      // Tokens of a ragged batch, at most.
  // The tensors given for the roles that cuDNN gets copies of, in the workspace.
  std::vector<std::pair<Role, Tensor>> staged;

  void stage(Role role, int64_t rows) {
    staged.emplace_back(role, tensors[role]);
    tensors[role] = Tensor::over({}, tensors[role].dtype, rows, tensors[role].cols);
  }

  int64_t window() const { return heads.window < length ? heads.window : 0; }

  std::vector<int64_t> key() const {
    std::vector<int64_t> numbers = {heads.query_heads,
                                    heads.kv_heads,
                                    heads.dim,
                                    heads.v_dim(),
                                    window(),
                                    bits_as<int32_t>(heads.scale),
                                    static_cast<int64_t>(layout),
                                    count,
                                    length,
                                    total};
    for (const Tensor& tensor : tensors) numbers.push_back(tensor.stride);
    return numbers;
  }
};

// A plan takes a second or so to compile, so ragged batches are rounded up to a few sizes.
Problem ragged_problem(const ops::Heads& heads, const Tensors& tensors,
                       const ops::Sequences& sequences) {
  Problem problem{heads,
                  tensors,
                  Layout::kRagged,
                  round_up_to_power(sequences.count(), 32),
                  round_up_to_power(sequences.longest(), 1024),
                  round_up_to_power(sequences.host.back(), kLeastBatchTokens)};
  if (!tensors[kGradOut]) return problem;
  // In a ragged batch, cuDNN finds a gradient's sequences by its input's offsets, so the two need
  // one stride. It also sizes its sums for each query head by k's and v's, times the group.
  for (const auto& [in, grad] : {std::pair(kQ, kGradQ), {kK, kGradK}, {kV, kGradV}}) {
    if (tensors[in].stride == tensors[grad].stride && (in == kQ || heads.group() == 1)) continue;
    for (const Role role : {in, grad}) problem.stage(role, tensors[role].rows);
  }
  return problem;
}

Problem padded_problem(const ops::Heads& heads, const Tensors& tensors, const PaddedBatch& batch) {
  Problem problem{heads, tensors, Layout::kPadded, batch.count, batch.length};
  for (int role = 0; role < kRoles; ++role) {
    if (tensors[role]) problem.stage(static_cast<Role>(role), problem.count * problem.length);
  }
  return problem;
}

class GraphBuilder {
 public:
  GraphBuilder(const Problem& problem, const Generation& generation) : p_(problem) {
    graph->set_sm_version(generation.sm)
        .set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (p_.tensors[kGradOut]) {
      auto options = masked(fe::graph::SDPA_backward_attributes());
      if (p_.layout == Layout::kRagged)
        options.set_max_total_seq_len_q(p_.total).set_max_total_seq_len_kv(p_.total);
      const auto [grad_q, grad_k, grad_v] = graph->sdpa_backward(
          input(kQ), input(kK), input(kV), input(kOut), input(kGradOut), input(kLse), options);
      describe(grad_q, kGradQ)->set_output(true);
      describe(grad_k, kGradK)->set_output(true);
      describe(grad_v, kGradV)->set_output(true);
    } else {
      const bool training = static_cast<bool>(p_.tensors[kLse]);
      const auto [out, lse] =
          graph->sdpa(input(kQ), input(kK), input(kV),
                      masked(fe::graph::SDPA_attributes()).set_generate_stats(training));
      describe(out, kOut)->set_output(true);
      if (training) describe(lse, kLse)->set_output(true);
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
    const bool like_keys = role == kQ || role == kK || role == kGradQ || role == kGradK;
    const int64_t dim = role == kLse ? 1 : like_keys ? p_.heads.dim : p_.heads.v_dim();
    node->set_uid(role + 1)
        .set_dim({p_.count, tensor.cols / dim, p_.length, dim})
        .set_stride({p_.length * tensor.stride, dim, tensor.stride, 1});
    if (role == kLse) node->set_data_type(fe::DataType_t::FLOAT);
    if (role == kLse && p_.layout != Layout::kRagged)
      node->set_stride({p_.length * tensor.stride, p_.length, 1, 1});
    if (p_.layout == Layout::kRagged)
      node->set_ragged_offset(list(kFirstOffsetsId + role, p_.count + 1, fe::DataType_t::INT64));
    return node;
  }

  template <class Options>
  Options masked(Options options) {
    options.set_attn_scale(p_.heads.scale).set_causal_mask(true);
    if (p_.window() > 0) options.set_diagonal_band_left_bound(static_cast<int>(p_.window()));
    if (p_.layout == Layout::kDense) return options;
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
    auto graph = GraphBuilder(problem, device.generation()).graph;
    fe::error_t status = graph->build(handle.get(), {fe::HeurMode_t::A});
    if (status.is_good()) return graph;
    if (!std::exchange(has_refused, true)) {
      const std::string reason = status.get_message();
      note("cuDNN has no plan for this attention, so a slower kernel takes over: {:.200}",
           reason.substr(0, reason.find('\n')));
    }
    return nullptr;
  }

  bool has_plan(const Problem& problem) {
    const auto [entry, is_new] = plans.try_emplace(problem.key());
    if (is_new) entry->second = plan(problem);
    return entry->second != nullptr;
  }

  // The workspace holds the tables, then the staged tensors, and then cuDNN's own part.
  struct Workspace {
    std::byte *tables, *rest;
  };
  Workspace lay_out(Problem& problem, int64_t table_bytes) {
    int64_t own_bytes = table_bytes;
    for (const auto& [role, given] : problem.staged)
      own_bytes += round_up(problem.tensors[role].bytes(), 256);
    std::byte* tables = device.workspace(own_bytes + plans.at(problem.key())->get_workspace_size());
    std::byte* room = tables + table_bytes;
    for (const auto& [role, given] : problem.staged) {
      problem.tensors[role].memory = Memory(Memory(), room);
      room += round_up(problem.tensors[role].bytes(), 256);
    }
    return {tables, room};
  }

  void call(const Problem& problem, std::unordered_map<int64_t, void*> pointers,
            std::byte* workspace) {
    for (int64_t role = 0; role < kRoles; ++role) {
      if (problem.tensors[role]) pointers[role + 1] = problem.tensors[role].data();
    }
    fe::error_t status = plans.at(problem.key())->execute(handle.get(), pointers, workspace);
    if (status.is_bad()) fail("cuDNN failed in attention: {}", status.get_message());
  }

  bool run_dense(Problem problem) {
    if (!has_plan(problem)) return false;
    call(problem, {}, lay_out(problem, 0).rest);
    return true;
  }

  bool run_ragged(Problem problem, const ops::Sequences& sequences) {
    if (!has_plan(problem)) return false;
    RaggedTables tables{problem.count, round_up(problem.count + 1, 32)};
    const Workspace workspace = lay_out(problem, (kRoles + 1) * tables.pitch * 8);
    tables.offsets = reinterpret_cast<int64_t*>(workspace.tables);
    tables.lengths = reinterpret_cast<int32_t*>(tables.offsets + kRoles * tables.pitch);
    std::unordered_map<int64_t, void*> pointers = {{kQueryLengthsId, tables.lengths},
                                                   {kKeyLengthsId, tables.lengths}};
    for (int64_t role = 0; role < kRoles; ++role) {
      if (!problem.tensors[role]) continue;
      tables.strides[role] = problem.tensors[role].stride;
      pointers[kFirstOffsetsId + role] = tables.offsets + role * tables.pitch;
    }
    fill_ragged_tables(device, sequences, tables);
    for (const auto& [role, given] : problem.staged) {
      if (!is_result(problem.tensors, role))
        dispatch(device, ops::Copy{given, problem.tensors[role]});
    }
    call(problem, std::move(pointers), workspace.rest);
    for (const auto& [role, given] : problem.staged) {
      if (is_result(problem.tensors, role))
        dispatch(device, ops::Copy{problem.tensors[role], given});
    }
    return true;
  }

  bool run_padded(Problem problem, const PaddedBatch& batch) {
    if (!has_plan(problem)) return false;
    const Workspace workspace = lay_out(problem, round_up(problem.count * 4, 256));
    auto* lengths = reinterpret_cast<int32_t*>(workspace.tables);
    fill_padded_lengths(device, batch, lengths);
    for (const auto& [role, given] : problem.staged) {
      if (!is_result(problem.tensors, role)) pad(device, batch, given, problem.tensors[role]);
    }
    call(problem, {{kQueryLengthsId, lengths}, {kKeyLengthsId, lengths}}, workspace.rest);
    for (const auto& [role, given] : problem.staged) {
      if (is_result(problem.tensors, role)) unpad(device, batch, problem.tensors[role], given);
    }
    return true;
  }

  bool run(const ops::Heads& heads, const ops::Sequences& sequences, const Tensors& tensors) {
    if (is_dense(sequences))
      return run_dense({heads, tensors, Layout::kDense, sequences.count(), sequences.longest()});
    // For other sizes of head, a ragged batch would take workspace as if it were padded whole.
    if (device.generation().takes_ragged_attention() && heads.dim % 16 == 0 &&
        heads.v_dim() % 16 == 0)
      return run_ragged(ragged_problem(heads, tensors, sequences), sequences);
    return std::ranges::all_of(padded_batches(sequences), [&](const PaddedBatch& batch) {
      return run_padded(padded_problem(heads, tensors, batch), batch);
    });
  }
};

FusedAttention::FusedAttention(Device& device) : state_(new State{device}) {}

bool FusedAttention::run(const ops::Attention& op) {
  return state_->run(op.heads, op.sequences, {op.q, op.k, op.v, op.out, op.lse});
}

bool FusedAttention::run(const ops::AttentionBackward& op) {
  return state_->run(
      op.heads, op.sequences,
      {op.q, op.k, op.v, op.out, op.lse, op.grad_out, op.grad_q, op.grad_k, op.grad_v});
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
