#include "weights/bucket.h"

#include <algorithm>

namespace weft {
namespace {

constexpr int64_t kAlignment = 128;  // Elements: 256 bytes of bf16, which cuBLAS likes best.

auto treatment(const Parameter* parameter) {
  return std::pair(parameter->placement, parameter->decays());
}

Tensor place_in(const Tensor& whole, const Bucket::Member& member) {
  const Parameter& p = *member.parameter;
  if (!whole) return {};
  const Tensor run = whole.slice_cols(member.offset, member.size);
  return p.packing ? run : run.reshape(p.rows, p.cols);
}

}  // namespace

Bucket::Bucket(std::vector<const Parameter*> parameters, const Unit& owner, Communicator& group,
               Format how, Homes where)
    : unit(&owner),
      replicas(&group),
      format(how),
      homes(where),
      frozen(parameters.front()->frozen) {
  std::ranges::stable_sort(parameters, {}, treatment);
  for (const Parameter* parameter : parameters) {
    members.push_back(
        {parameter, size, is_packed() ? format.packed_size(*parameter) : parameter->size()});
    size += round_up(members.back().size, kAlignment);
  }
  const bool sharded = homes.state == Home::kSharded;
  const int shards = sharded ? group.size() : 1;
  size = round_up(size, shards * kAlignment);
  shard_size = size / shards;
  shard_start = sharded ? group.rank() * shard_size : 0;
}

std::vector<Bucket::Span> Bucket::spans() const {
  std::vector<Span> result;
  std::map<Moments, int64_t> taken;
  for (const auto& [parameter, offset, length, held, moments] : members) {
    const int64_t begin = std::max<int64_t>(offset - shard_start, 0);
    const int64_t end = std::min(offset + round_up(length, kAlignment) - shard_start, shard_size);
    if (begin >= end) continue;
    int64_t& slot = taken[moments];
    if (result.empty() || result.back().moments != moments ||
        std::pair(result.back().placement, result.back().decays) != treatment(parameter)) {
      if (moments == Moments::kEightBit) slot = round_up(slot, ops::Codebook::kBlock);
      result.push_back({begin, 0, parameter->decays(), parameter->placement, moments, slot});
    }
    result.back().size += end - begin;
    slot += end - begin;
  }
  return result;
}

std::vector<Bucket::Owned> Bucket::owned() const {
  std::vector<Owned> result;
  if (is_packed()) return result;
  for (const auto& [parameter, offset, length, held, moments] : members) {
    int64_t start = offset - shard_start;
    for (const Piece& piece : parameter->pieces) {
      // A shard may begin and end in the middle of a row.
      const int64_t end = std::min(piece.rows * piece.cols, shard_size - start);
      for (int64_t at = std::max<int64_t>(-start, 0); at < end;) {
        const int64_t col = at % piece.cols;
        const int64_t cols = std::min(piece.cols - col, end - at);
        const int64_t rows = cols == piece.cols ? (end - at) / cols : 1;
        result.push_back(
            {{piece.weight.name, piece.row + at / piece.cols, piece.col + col, rows, cols},
             start + at,
             parameter,
             &piece.weight});
        at += rows * cols;
      }
      start += piece.rows * piece.cols;
    }
  }
  return result;
}

std::vector<Bucket::Owned> Bucket::owned(const Span& span) const {
  std::vector<Owned> result = owned();
  for (Owned& each : result) each.offset -= span.offset;
  std::erase_if(result,
                [&](const Owned& each) { return each.offset < 0 || each.offset >= span.size; });
  return result;
}

Bucket::State Bucket::state_of(const Span& span) const {
  State result = {{kMasterWeights, span.of(master())}};
  for (const auto& [name, dtype, values_each] : tensors_of(span.moments)) {
    result[name] =
        state.at(name).slice_cols(span.slot / values_each, ceil_div(span.size, values_each));
  }
  return result;
}

void Bucket::set_values(const Tensor& whole) {
  values = whole;
  for (Member& member : members) member.held->value = place_in(whole, member);
}

void Bucket::set_grads(const Tensor& whole) {
  grads = whole;
  for (Member& member : members) member.held->grad = place_in(whole, member);
}

void Bucket::note_cleared_grads() {
  for (Member& member : members) member.held->grad_is_zero = true;
}

}  // namespace weft
