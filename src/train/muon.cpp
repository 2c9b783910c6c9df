#include "train/muon.h"

#include <algorithm>

namespace weft {
namespace {

constexpr float kMuonBeta = 0.95F;
constexpr std::string_view kFactorMark = ".lora_";

// What is orthogonalized by itself: a weight of the files, or one expert's part of a factor.
struct WholeMatrix {
  // A rectangle of it that lies in this rank's bucket.
  struct Part {
    int64_t offset, row, col, rows, cols;

    Tensor in_run(const Tensor& run) const {
      return run.slice_cols(offset, rows * cols).reshape(rows, cols);
    }
    Tensor in_matrix(const Tensor& whole) const {
      return whole.slice_rows(row, rows).slice_cols(col, cols);
    }
  };

  int64_t rows, cols;
  bool is_copied;  // Every tensor-parallel rank has it all.
  std::vector<Part> parts;

  // Whether the other tensor-parallel ranks have the other parts.
  bool is_split() const {
    int64_t held = 0;
    for (const Part& part : parts) held += part.rows * part.cols;
    return held < rows * cols;
  }
  // In proportion to the FLOPs of orthogonalizing it.
  double cost() const {
    const auto side = static_cast<double>(std::min(rows, cols));
    return side * side * (2 * static_cast<double>(std::max(rows, cols)) + side);
  }
};

// An adapter stacks the experts' factors: A is [experts * rank, inputs], and B has `rank` columns.
int64_t matrices_stacked_in(const Weight& weight, const Unit& unit) {
  const size_t mark = weight.name.rfind(kFactorMark);
  if (mark == std::string::npos) return 1;
  const std::string stem = weight.name.substr(0, mark + kFactorMark.size());
  const std::string a = stem + "A.weight", b = stem + "B.weight";
  int64_t all_ranks = 1, rank = 1;
  for (const Parameter& parameter : unit.parameters) {
    if (!parameter.is_adapter) continue;
    for (const Piece& piece : parameter.pieces) {
      if (piece.weight.name == a) all_ranks = piece.weight.rows;
      if (piece.weight.name == b) rank = piece.weight.cols;
    }
  }
  return all_ranks / rank;
}

// The costliest first, in the same order on every rank.
std::vector<WholeMatrix> whole_matrices(const Bucket& bucket) {
  std::map<std::string, int64_t> heights;
  std::map<std::pair<std::string, int64_t>, WholeMatrix> found;
  for (const Bucket::Member& member : bucket.members) {
    if (member.moments != Moments::kMomentum) continue;
    const bool is_copied = member.parameter->placement != Placement::kSplit;
    int64_t offset = member.offset;
    for (const Piece& piece : member.parameter->pieces) {
      const Weight& weight = piece.weight;
      int64_t& height = heights[weight.name];
      if (height == 0) height = weight.rows / matrices_stacked_in(weight, *bucket.unit);
      for (int64_t row = piece.row, end = piece.row + piece.rows; row < end;) {
        const int64_t rows = std::min(end - row, height - row % height);
        found.try_emplace({weight.name, row / height}, WholeMatrix{height, weight.cols, is_copied})
            .first->second.parts.push_back({offset, row % height, piece.col, rows, piece.cols});
        offset += rows * piece.cols;
        row += rows;
      }
    }
  }
  std::vector<WholeMatrix> matrices;
  matrices.reserve(found.size());
  for (auto& [key, matrix] : found) matrices.push_back(std::move(matrix));
  std::ranges::stable_sort(matrices, std::greater(), &WholeMatrix::cost);
  return matrices;
}

// Five Newton-Schulz steps, X = a X + (b G + c G²) X with G = X Xᵀ, bring X's singular values near
// 1. A tall X is multiplied from the right instead. A matmul adds to its output without scaling
// that, and scaling it first would round once more. So a and b are factored out, and the true X is
// `x` times the factor that this returns.
float newton_schulz(const Rows& room, Tensor& x) {
  using enum ops::MatmulForm;
  constexpr float kA = 3.4445F, kB = -4.775F, kC = 2.0315F;
  const bool is_tall = x.rows > x.cols;
  const int64_t side = std::min(x.rows, x.cols);
  Tensor next = room.fixed(x.dtype, x.rows, x.cols);
  const Tensor gram = room.fixed(x.dtype, side, side), sum = room.fixed(x.dtype, side, side);
  room.run(ops::Normalize{x, 1e-7F});
  float factor = 1;
  for (int step = 0; step < 5; ++step) {
    room.run(ops::Matmul{
        .form = is_tall ? kAtB : kABt, .a = x, .b = x, .out = gram, .scale = factor * factor});
    room.run(ops::Copy{gram, sum});
    room.run(ops::Matmul{.a = gram, .b = gram, .out = sum, .scale = kC / kB, .accumulate = true});
    room.run(ops::Copy{x, next});
    room.run(ops::Matmul{.form = is_tall ? kABt : kAB,
                         .a = is_tall ? x : sum,
                         .b = is_tall ? sum : x,
                         .out = next,
                         .scale = kB / kA,
                         .accumulate = true});
    std::swap(x, next);
    factor *= kA;
  }
  return factor;
}

// Replaces the matrix's parts in `run` with those of its update, whose values' RMS is about 0.2.
void orthogonalize(const Rows& room, const WholeMatrix& matrix, const Tensor& run,
                   Communicator& tp) {
  Tensor x = room.fixed(run.dtype, matrix.rows, matrix.cols);
  if (matrix.is_split()) room.run(ops::Fill{x});
  for (const WholeMatrix::Part& part : matrix.parts)
    room.run(ops::Copy{part.in_run(run), part.in_matrix(x)});
  if (matrix.is_split()) tp.run(comm::AllReduce{x});
  const float scale = newton_schulz(room, x) * 0.2F *
                      std::sqrt(static_cast<float>(std::max(matrix.rows, matrix.cols)));
  // GPUs may round their matmuls differently, and copies must stay equal, so all take the first's.
  if (matrix.is_copied && tp.rank() > 0) room.run(ops::Fill{x});
  if (matrix.is_copied) tp.run(comm::AllReduce{x});
  for (const WholeMatrix::Part& part : matrix.parts)
    room.run(ops::Copy{part.in_matrix(x), part.in_run(run), false, scale});
}

}  // namespace

bool is_hidden_matrix(const Parameter& parameter) {
  const Weight& weight = parameter.pieces.front().weight;
  return parameter.may_be_packed ||
         (!weight.is_vector() && weight.name.find(kFactorMark) != std::string::npos);
}

// The replicas gather the directions, share out the matrices, and add up their results. Each sum
// has one term that isn't zero, so no message rounds anything.
void muon_step(Weights& weights, const Bucket& bucket, const MuonRule& rule) {
  const std::vector<WholeMatrix> matrices = whole_matrices(bucket);
  if (matrices.empty()) return;
  const Rows room = weights.token_rows(1, 1);
  Communicator& replicas = *bucket.replicas;
  const bool is_sharded = bucket.homes.state == Home::kSharded;
  std::vector<Bucket::Span> spans = bucket.spans();
  std::erase_if(spans, [](const Bucket::Span& s) { return s.moments != Moments::kMomentum; });

  const Tensor run = room.fixed(DType::kBF16, 1, bucket.size), shard = bucket.shard_of(run);
  room.run(ops::Fill{shard});
  for (const Bucket::Span& span : spans) {
    room.run(ops::Nesterov{kMuonBeta, rule.grad_scale, span.of(bucket.grad_shard),
                           bucket.state_of(span).at(kMomentum), span.of(shard)});
  }
  if (is_sharded) replicas.run(comm::AllGather{shard, run});

  std::vector<double> loads(replicas.size());
  for (const WholeMatrix& matrix : matrices) {
    const auto idlest = std::ranges::min_element(loads);
    *idlest += matrix.cost();
    if (idlest - loads.begin() == replicas.rank()) {
      orthogonalize(room, matrix, run, *weights.groups().tp);
    } else {
      for (const WholeMatrix::Part& part : matrix.parts) room.run(ops::Fill{part.in_run(run)});
    }
  }
  replicas.run(is_sharded ? comm::Message(comm::ReduceScatter{run, shard})
                          : comm::Message(comm::AllReduce{run}));

  for (const Bucket::Span& span : spans) {
    const Tensor master = bucket.state_of(span).at(kMasterWeights);
    if (rule.keep != 1) room.run(ops::Copy{master, master, false, rule.keep});
    room.run(ops::Copy{span.of(shard), master, true, -rule.lr});
    if (const Tensor values = bucket.compute_weights(span)) room.run(ops::Copy{master, values});
  }
}

}  // namespace weft
