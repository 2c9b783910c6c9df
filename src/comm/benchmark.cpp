#include "comm/benchmark.h"

#include <algorithm>

#include "core/random.h"
#include "core/units.h"

namespace weft {
namespace {

// Buffers are [parts, count]. A rank's input is a pattern that differs by rank, part and position.
class Bench {
 public:
  Bench(const CollectiveTrial& trial, Communicator& group, Backend& backend)
      : trial_(trial), group_(group), backend_(backend), rank_(group.rank()), size_(group.size()) {
    const bool whole = is(Collective::kAllReduce) || is(Collective::kSendReceive);
    parts_ = whole ? 1 : size_;
    count_ = std::max<int64_t>(trial.bytes / size_of(trial.dtype) / parts_, 1);
  }

  CollectiveResult measure() {
    const double others = (size_ - 1.0) / size_;
    CollectiveResult result{parts_ * count_ * size_of(trial_.dtype), count_, others};
    if (is(Collective::kAllReduce)) result.bus_factor = 2 * others;
    if (is(Collective::kSendReceive)) result.bus_factor = 1;
    if (!is(Collective::kAllReduce)) result.out_of_place = time(false);
    if (is_sum(trial_.collective) || is(Collective::kAllGather)) result.in_place = time(true);
    return result;
  }

 private:
  bool is(Collective collective) const { return trial_.collective == collective; }

  // Whole numbers that add up to 256 at most, so that any order of sums is exact even in bf16.
  float given(int rank, int64_t part, int64_t i) const {
    return rank < 256
               ? RandomKey().with(rank).with(part).with(i).state % (256 / std::min(size_, 256) + 1)
               : 0;
  }

  float expected(int64_t part, int64_t i) const {
    if (is(Collective::kAllGather)) return given(part, 0, i);
    if (is(Collective::kAllToAll)) return given(part, rank_, i);
    if (is(Collective::kSendReceive)) return given((rank_ + size_ - 1) % size_, 0, i);
    float sum = 0;
    for (int rank = 0; rank < size_; ++rank) sum += given(rank, parts_ > 1 ? rank_ : 0, i);
    return sum;
  }

  comm::Message message(const Tensor& in, const Tensor& out) const {
    if (is(Collective::kAllReduce)) return comm::AllReduce{in};
    if (is(Collective::kAllGather)) return comm::AllGather{in, out};
    if (is(Collective::kReduceScatter)) return comm::ReduceScatter{in, out};
    if (is(Collective::kSendReceive)) {
      return comm::Exchange{{{(rank_ + 1) % size_, in}}, {{(rank_ + size_ - 1) % size_, out}}};
    }
    comm::Exchange all;
    for (int peer = 0; peer < size_; ++peer) {
      all.sends.push_back({peer, in.slice_rows(peer, 1)});
      all.receives.push_back({peer, out.slice_rows(peer, 1)});
    }
    return all;
  }

  int64_t count_wrong(const Tensor& in, const Tensor& out) {
    std::vector<float> values(in.size());
    for (int64_t at = 0; at < in.size(); ++at) values[at] = given(rank_, at / count_, at % count_);
    backend_.run(ops::Fill{out, -1});
    backend_.upload(converted(Tensor::borrow(values), in.dtype).reshape(in.rows, in.cols), in);
    group_.run(message(in, out));
    values = to_floats(backend_.to_host(out));
    int64_t wrong = 0;
    for (int64_t at = 0; at < out.size(); ++at) {
      wrong += values[at] == expected(at / count_, at % count_) ? 0 : 1;
    }
    return wrong;
  }

  CollectiveResult::Timing time(bool in_place) {
    const Tensor first = backend_.zeros(trial_.dtype, parts_, count_);
    const Tensor second = in_place ? first : backend_.zeros(trial_.dtype, parts_, count_);
    const Tensor in = is(Collective::kAllGather) ? first.slice_rows(rank_, 1) : first;
    const Tensor out = is(Collective::kReduceScatter) ? second.slice_rows(rank_, 1) : second;
    const auto repeat = [&](int64_t times) {
      const Stopwatch watch;
      for (int64_t i = 0; i < times; ++i) group_.run(message(in, out));
      backend_.finish();
      return watch.seconds();
    };
    repeat(trial_.warmup);
    double totals[2] = {};
    group_.sum_on_host(totals);  // So that all start together.
    totals[0] = repeat(trial_.iterations) / trial_.iterations;
    for (int64_t i = 0; i < trial_.checks; ++i) totals[1] += count_wrong(in, out);
    group_.sum_on_host(totals);
    return {totals[0] / size_, static_cast<int64_t>(totals[1])};
  }

  const CollectiveTrial& trial_;
  Communicator& group_;
  Backend& backend_;
  int rank_, size_;
  int64_t parts_, count_;
};

}  // namespace

CollectiveResult time_collective(const CollectiveTrial& trial, Communicator& group,
                                 Backend& backend) {
  return Bench(trial, group, backend).measure();
}

}  // namespace weft
