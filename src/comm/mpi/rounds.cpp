#include "comm/mpi/rounds.h"

#include "core/error.h"
#include "core/units.h"

namespace weft::mpi {
namespace {

using Requests = std::vector<MPI_Request>;

// MPI's counts are 32-bit ints, and its reductions need scratch memory as large as the message, so
// messages go in pieces. The pieces depend only on the size, so the order of additions is the same
// in every run.
constexpr int64_t kPieceBytes = 4 * kMiB;

struct Sum {
  MPI_Datatype type;
  MPI_Op op;
};

void add_bf16(void* from, void* to, int* count, MPI_Datatype* /*type*/) {
  const auto* addends = static_cast<const BFloat16*>(from);
  auto* sums = static_cast<BFloat16*>(to);
  for (int i = 0, n = *count; i < n; ++i) sums[i] = BFloat16(sums[i] + addends[i]);
}

Sum sum_of(DType dtype) {
  if (dtype == DType::kF32) return {MPI_FLOAT, MPI_SUM};
  if (dtype != DType::kBF16) fail("ranks can't sum {}", name_of(dtype));
  static const Sum kBf16 = [] {
    Sum sum{MPI_UINT16_T};
    check(MPI_Op_create(add_bf16, 1, &sum.op), "defining the sum of bf16");
    return sum;
  }();
  return kBf16;
}

struct Planner {
  MPI_Comm comm;
  int rank, size;

  // One round for each piece of `tensor`: call(requests, offset in bytes, elements).
  template <class Call>
  static std::deque<Task::Round> in_pieces(const Tensor& tensor, Call call) {
    std::deque<Task::Round> rounds;
    for (int64_t at = 0; at < tensor.bytes(); at += kPieceBytes) {
      const int count = std::min(kPieceBytes, tensor.bytes() - at) / size_of(tensor.dtype);
      rounds.emplace_back([=](Requests& requests) { call(requests, at, count); });
    }
    return rounds;
  }

  std::deque<Task::Round> operator()(const comm::AllReduce& m) const {
    return in_pieces(m.values, [*this, &m](Requests& requests, int64_t at, int count) {
      const auto [type, op] = sum_of(m.values.dtype);
      check(MPI_Iallreduce(MPI_IN_PLACE, m.values.data<std::byte>() + at, count, type, op, comm,
                           &requests.emplace_back()),
            "starting a sum");
    });
  }

  std::deque<Task::Round> operator()(const comm::AllGather& m) const {
    return in_pieces(m.part, [*this, &m](Requests& requests, int64_t at, int count) {
      const int bytes = count * size_of(m.part.dtype);
      std::byte* first = m.whole.data<std::byte>() + at;
      std::byte* own = first + rank * m.part.bytes();
      if (const auto* given = m.part.data<std::byte>() + at; given != own)
        std::memcpy(own, given, bytes);
      MPI_Datatype piece{};  // The ranks' pieces lie a whole part apart.
      MPI_Datatype spaced{};
      MPI_Type_contiguous(bytes, MPI_BYTE, &piece);
      MPI_Type_create_resized(piece, 0, m.part.bytes(), &spaced);
      MPI_Type_commit(&spaced);
      check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, first, 1, spaced, comm,
                           &requests.emplace_back()),
            "starting an all-gather");
      MPI_Type_free(&spaced);
      MPI_Type_free(&piece);
    });
  }

  // MPI's reduce-scatter needs the ranks' pieces to be adjacent, so each piece is reduced to its
  // owner instead.
  std::deque<Task::Round> operator()(const comm::ReduceScatter& m) const {
    return in_pieces(m.part, [*this, &m](Requests& requests, int64_t at, int count) {
      const auto [type, op] = sum_of(m.part.dtype);
      for (int owner = 0; owner < size; ++owner) {
        const void* from = m.whole.data<std::byte>() + owner * m.part.bytes() + at;
        void* to = owner == rank ? m.part.data<std::byte>() + at : nullptr;
        check(MPI_Ireduce(from == to ? MPI_IN_PLACE : from, to, count, type, op, owner, comm,
                          &requests.emplace_back()),
              "starting a sum");
      }
    });
  }

  std::deque<Task::Round> operator()(const comm::Exchange& m) const {
    return {[*this, &m](Requests& requests) {
      const auto post = [&](const std::vector<comm::Exchange::Transfer>& transfers, auto call) {
        for (const auto& [peer, values] : transfers) {
          for (int64_t at = 0; at < values.bytes(); at += kPieceBytes) {
            const int bytes = std::min(kPieceBytes, values.bytes() - at);
            check(call(values.template data<std::byte>() + at, bytes, MPI_BYTE, peer, 0, comm,
                       &requests.emplace_back()),
                  "starting a transfer");
          }
        }
      };
      post(m.receives, MPI_Irecv);
      post(m.sends, MPI_Isend);
    }};
  }
};

}  // namespace

std::deque<Task::Round> rounds_of(const comm::Message& message, MPI_Comm comm, int rank, int size) {
  return std::visit(Planner{comm, rank, size}, message);
}

}  // namespace weft::mpi
