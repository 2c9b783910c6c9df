#include "backends/sycl/launch.h"

namespace weft::portable {

Slices::Slices(Device& device, int64_t row_count, const Tensor& totals)
    : rows(row_count),
      each(totals ? std::max<int64_t>(8, ceil_div(rows, 128)) : 1),
      count(ceil_div(rows, each)),
      sums(totals ? device.workspace<float>(count * totals.cols, Device::kPartialSums) : nullptr) {}

void Slices::add_to(Device& device, const Tensor& totals) const {
  if (!totals) return;
  for_each_element(device, 1, totals.cols,
                   [slices = *this, out = floats(totals), cols = totals.cols](int64_t, int64_t c) {
                     float sum = 0;
                     for (int64_t slice = 0; slice < slices.count; ++slice)
                       sum += slices.sums[slice * cols + c];
                     out[c] += sum;
                   });
}

void execute(Device& device, const ops::Fill& op) {
  const View out = op.out;
  for_each_element(device, 1, op.out.size(),
                   [=, value = op.value](int64_t, int64_t i) { out.put(0, i, value); });
}

void execute(Device& device, const ops::FillNormal& op) {
  const View out = op.out;
  for_each_element(
      device, op.out.rows, op.out.cols,
      [=, key = op.key, stddev = op.stddev, first = op.first, pitch = op.pitch](
          int64_t r, int64_t c) { out.put(r, c, stddev * key.normal(first + r * pitch + c)); });
}

void execute(Device& device, const ops::Copy& op) {
  const View in = op.in, out = op.out;
  const bool accumulate = op.accumulate;
  for_each_element(device, op.in.rows, op.in.cols,
                   [=](int64_t r, int64_t c) { out.put(r, c, in(r, c), accumulate); });
}

void execute(Device& device, const ops::GatherRows& op) {
  const View table = op.table, out = op.out;
  const int32_t* index = integers(op.index);
  const int64_t table_rows = op.table.rows;
  const bool accumulate = op.accumulate;
  for_each_element(device, op.out.rows, op.out.cols, [=](int64_t r, int64_t c) {
    out.put(r, c, index[r] >= 0 && index[r] < table_rows ? table(index[r], c) : 0, accumulate);
  });
}

// Rows with the same index are chained, and the first of each chain adds them all.
void execute(Device& device, const ops::ScatterRows& op) {
  const View in = op.in, table = op.table;
  const int32_t* index = integers(op.index);
  const auto rows = static_cast<int32_t>(op.in.rows);
  const int64_t table_rows = op.table.rows;
  auto* next = device.workspace<int32_t>(2 * op.in.rows);
  int32_t* is_first = next + rows;
  for_each_element(device, 1, rows, [=](int64_t, int64_t r) {
    const int32_t own = index[r];
    const auto self = static_cast<int32_t>(r);
    int32_t following = rows;
    int32_t first = self;
    for (int32_t other = rows - 1; other >= 0; --other) {
      following = index[other] == own && other > self ? other : following;
      first = index[other] == own ? other : first;
    }
    next[r] = following;
    is_first[r] = first == self && own >= 0 && own < table_rows;
  });
  for_each_element(device, rows, op.in.cols, [=](int64_t r, int64_t c) {
    if (is_first[r] == 0) return;
    float sum = 0;
    for (int64_t link = r; link < rows; link = next[link]) sum += in(link, c);
    table.put(index[r], c, sum, true);
  });
}

void execute(Device& device, const ops::ColumnSum& op) {
  add_column_sums(device, op.in.rows, op.out, View(op.in));
}

void execute(Device& device, const ops::Sum& op) {
  constexpr int64_t kPiece = 1 << 14;
  const float* in = floats(op.in);
  float* out = floats(op.out);
  const int64_t count = op.in.cols;
  const int64_t pieces = ceil_div(count, kPiece);
  auto* partial = device.workspace<float>(pieces);
  for_each_long_row(device, pieces, [=, squares = op.squares](WorkGroup team, int64_t piece) {
    const float* x = in + piece * kPiece;
    const float sum = team.sum(sycl::min(kPiece, count - piece * kPiece),
                               [&](int64_t i) { return squares ? x[i] * x[i] : x[i]; });
    if (team.leads()) partial[piece] = sum;
  });
  for_each_long_row(device, 1, [=](WorkGroup team, int64_t) {
    const float sum = team.sum(pieces, [&](int64_t i) { return partial[i]; });
    if (team.leads()) *out += sum;
  });
}

}  // namespace weft::portable
