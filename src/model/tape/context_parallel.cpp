#include "model/tape/context_parallel.h"

#include <numeric>

namespace weft {

// The columns that each rank gets of a matrix, and the all-to-all in both directions.
struct HeadShare::Columns {
  struct Run {
    int rank;
    int64_t first, count;
    int64_t offset;  // Among that rank's columns.
    bool is_copy;    // An earlier run has the same columns.
  };

  // The matrix has `dim` columns for each `group` heads, and a rank for each `own_group`.
  Columns(const HeadShare& share, int64_t dim, int64_t group, int64_t own_group)
      : widths(share.ranks_) {
    int64_t reached = 0;
    for (int rank = 0; rank < share.ranks_; ++rank) {
      for (int64_t head = share.first_of(rank); head < share.first_of(rank + 1);
           head += own_group) {
        const int64_t first = head / group * dim;
        const bool is_copy = first < std::exchange(reached, first + dim);
        if (!is_copy && widths[rank] > 0 && !runs.back().is_copy) {
          runs.back().count += dim;
        } else {
          runs.push_back({rank, first, dim, widths[rank], is_copy});
        }
        widths[rank] += dim;
      }
    }
  }

  // [own tokens, all columns] -> [all tokens, own columns]
  Tensor spread(const Pass& pass, const Tensor& own) const {
    Communicator& cp = *pass.groups().cp;
    Tensor all = pass.all_tokens().matrix(widths[cp.rank()], own.dtype);
    const Transfers parcels = new_parcels(pass, own.dtype);
    for (const Run& run : runs)
      pass.tokens.run(ops::Copy{own.slice_cols(run.first, run.count), place_of(run, parcels)});
    cp.run(comm::Exchange{parcels, by_tokens(cp, all)});
    return all;
  }

  // The other way, into `own`.
  void collect(const Pass& pass, const Tensor& all, const Tensor& own) const {
    Communicator& cp = *pass.groups().cp;
    const Transfers parcels = new_parcels(pass, own.dtype);
    cp.run(comm::Exchange{by_tokens(cp, all), parcels});
    for (const Run& run : runs) {
      pass.tokens.run(
          ops::Copy{place_of(run, parcels), own.slice_cols(run.first, run.count), run.is_copy});
    }
  }

  std::vector<Run> runs;
  std::vector<int64_t> widths;  // For each rank.

 private:
  using Transfers = std::vector<comm::Exchange::Transfer>;

  // For each rank: [own tokens, its columns]
  Transfers new_parcels(const Pass& pass, DType dtype) const {
    Transfers parcels;
    for (int rank = 0; rank < std::ssize(widths); ++rank)
      parcels.push_back({rank, pass.tokens.matrix(widths[rank], dtype)});
    return parcels;
  }
  static Tensor place_of(const Run& run, const Transfers& parcels) {
    return parcels[run.rank].values.slice_cols(run.offset, run.count);
  }
  // For each rank: [its tokens, own columns]
  static Transfers by_tokens(const Communicator& cp, const Tensor& all) {
    Transfers parts;
    for (int rank = 0; rank < cp.size(); ++rank) {
      const TokenShare share(all.rows, rank, cp.size());
      parts.push_back({rank, all.slice_rows(share.first, share.count)});
    }
    return parts;
  }
};

HeadShare::HeadShare(const MeshCoordinate& place, int64_t heads, int64_t group)
    : rank_(place.cp()), ranks_(place.layout.cp), all_(heads), group_(group), own_group_(group) {
  for (int rank = 1; rank < ranks_; ++rank) own_group_ = std::gcd(own_group_, first_of(rank));
}

Tensor HeadShare::columns_of(const Tensor& all) const {
  const int64_t dim = all.cols / all_;
  return all ? all.slice_cols(first_of(rank_) * dim, heads() * dim) : all;
}

Tensor HeadShare::rows_of(const Tensor& all) const {
  const int64_t dim = all.rows / all_;
  return all ? all.slice_rows(first_of(rank_) * dim, heads() * dim) : all;
}

Var HeadShare::trade(const Var& x, int64_t group, int64_t own_group) const {
  if (ranks_ == 1) return x;
  Pass& pass = x.pass();
  const Columns columns(*this, x.cols() / (all_ / group), group, own_group);
  Var y(pass, pass.all_tokens(), columns.spread(pass, x.value()));
  y.on_backward(Saves::kValues, [&pass, columns, to_x = x.gradient()](const Gradient& grad) {
    Tensor own = to_x->room();
    columns.collect(pass, grad.values, own);
    to_x->add({std::move(own)});
  });
  return y;
}

Var HeadShare::to_tokens(const Var& y) const {
  if (ranks_ == 1) return y;
  Pass& pass = y.pass();
  const int64_t dim = y.cols() / heads();
  const Columns columns(*this, dim, 1, 1);
  Var x(pass, pass.tokens, pass.tokens.matrix(all_ * dim));
  columns.collect(pass, y.value(), x.value());
  x.on_backward(Saves::kValues, [&pass, columns, to_y = y.gradient()](const Gradient& grad) {
    to_y->add({columns.spread(pass, grad.values)});
  });
  return x;
}

namespace {

Tensor supervised_of(int rank, const Pass& pass, const Tensor& all) {
  const std::vector<int64_t>& starts = pass.inputs.supervised_starts;
  return all.slice_cols(starts[rank], starts[rank + 1] - starts[rank]);
}

}  // namespace

Tensor all_gather_supervised(const Pass& pass, const Tensor& own) {
  Communicator& cp = *pass.groups().cp;
  if (cp.size() == 1) return own;
  Tensor all = pass.all_supervised().list(own.dtype);
  comm::Exchange exchange;
  for (int rank = 0; rank < cp.size(); ++rank) {
    exchange.sends.push_back({rank, own});
    exchange.receives.push_back({rank, supervised_of(rank, pass, all)});
  }
  cp.run(std::move(exchange));
  return all;
}

Tensor own_supervised(const Pass& pass, const Tensor& all) {
  return all ? supervised_of(pass.groups().cp->rank(), pass, all) : all;
}

}  // namespace weft
