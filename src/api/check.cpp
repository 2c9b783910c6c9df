#include <algorithm>
#include <array>
#include <tuple>

#include "api/batch.h"
#include "core/error.h"

namespace weft::blas {
namespace {

constexpr double kMostBytes = 0x1p56;  // More than any machine can address.

// One of A, B and C as it is stored: `lines` rows or columns, of `length` elements each.
struct Stored {
  const Batch& batch;
  char name;
  const Matrices& matrices;
  int64_t lines, length, ld, element;

  bool used() const { return name == 'c' ? batch.writes() : batch.reads(); }
  int64_t bytes() const { return ((lines - 1) * ld + length) * element; }
  // The matrices that may differ.
  int64_t count() const {
    return batch.grouped() || matrices.stride > 0 || name == 'c' ? batch.count : 1;
  }
  uintptr_t address(int64_t i) const {
    if (batch.grouped()) return reinterpret_cast<uintptr_t>(matrices.list[i]);
    return reinterpret_cast<uintptr_t>(matrices.first) + i * matrices.stride * element;
  }
};

std::string place_of(const Batch& batch) {
  return batch.grouped() ? fmt::format("gemm_batch, group {}", batch.group) : "gemm_batch";
}

std::array<Stored, 3> stored(Types types, const Batch& batch) {
  const Product& p = batch.product;
  const auto one = [&](char name, const Matrices& matrices, Transpose op, int64_t rows,
                       int64_t cols, int64_t ld) {
    const bool by_rows = (p.layout == Layout::kRowMajor) == (op == Transpose::kNone);
    return Stored{batch,
                  name,
                  matrices,
                  by_rows ? rows : cols,
                  by_rows ? cols : rows,
                  ld,
                  size_of(name == 'c' ? types.out : types.in)};
  };
  return {one('a', batch.a, p.transa, p.m, p.k, p.lda),
          one('b', batch.b, p.transb, p.k, p.n, p.ldb),
          one('c', batch.c, Transpose::kNone, p.m, p.n, p.ldc)};
}

void check_product(Types types, const Batch& batch) {
  const Product& p = batch.product;
  for (const auto& [name, value] : {std::pair{"m", p.m},
                                    {"n", p.n},
                                    {"k", p.k},
                                    {"batch_size", batch.count},
                                    {"stride_a", batch.a.stride},
                                    {"stride_b", batch.b.stride},
                                    {"stride_c", batch.c.stride}}) {
    if (value < 0) refuse("{}: `{}` is {}, and can't be negative.", place_of(batch), name, value);
  }
  for (const auto& [name, value] : {std::pair{"alpha", p.alpha}, {"beta", p.beta}}) {
    if (types.complex() || value.imag() == 0) continue;
    refuse("{}: `{}` has an imaginary part, and the matrices are real.", place_of(batch), name);
  }
}

void check_matrices(const Stored& x, int64_t alignment) {
  const Batch& batch = x.batch;
  if (x.ld < x.length) {
    refuse("{}: `ld{}` is {}, and with this layout, transpose and size must be at least {}.",
           place_of(batch), x.name, x.ld, x.length);
  }
  if (batch.grouped() && std::ssize(x.matrices.list) != batch.count) {
    refuse("{}: `{}` lists {} matrices, and `c` lists {}.", place_of(batch), x.name,
           x.matrices.list.size(), batch.count);
  }
  if (!x.used()) return;
  const double elements = static_cast<double>(x.lines) * x.ld +
                          static_cast<double>(batch.count - 1) * x.matrices.stride;
  if (elements * x.element > kMostBytes) {
    refuse("{0}: `{1}` would span {2:.3g} elements. Check its sizes, `ld{1}` and `stride_{1}`.",
           place_of(batch), x.name, elements);
  }
  for (int64_t i = 0; i < (batch.grouped() ? batch.count : 1); ++i) {
    if (x.address(i) != 0 && x.address(i) % alignment == 0) continue;
    refuse("{}: matrix {} of `{}` is null, or not aligned for its type.", place_of(batch), i,
           x.name);
  }
}

struct Region {
  const Stored* of;
  int64_t index;
  uintptr_t begin, end;
};

// Exact, so that matrices may lie in each other's gaps. `late` begins within `early`'s extent.
bool overlap(const Region& early, const Region& late) {
  const Stored &x = *early.of, &y = *late.of;
  const int64_t pitch = x.ld * x.element, step = y.ld * y.element;
  const int64_t lines = step == pitch ? 1 : y.lines;  // At the same pitch, all fall as the first.
  for (int64_t i = 0, at = late.begin - early.begin; i < lines && at < x.bytes(); ++i, at += step) {
    if (at % pitch < x.length * x.element || at % pitch + y.length * y.element > pitch) return true;
  }
  return false;
}

[[noreturn]] void refuse_overlap(const Region& output, const Region& other) {
  const Batch& batch = other.of->batch;
  refuse(
      "{}: matrix {} of `c` overlaps matrix {} of `{}`{}. Each result needs memory of its own{}.",
      place_of(output.of->batch), output.index, other.index, other.of->name,
      batch.grouped() ? fmt::format(" in group {}", batch.group) : "",
      batch.grouped() || other.of->name != 'c' ? "" : ": check `stride_c` and `ldc`");
}

// In order of address, each matrix is compared with the earlier ones that reach as far as it.
void check_overlaps(const std::vector<Stored>& all) {
  std::vector<Region> regions, outputs, inputs;
  for (const Stored& x : all) {
    for (int64_t i = 0; i < x.count(); ++i)
      regions.push_back({&x, i, x.address(i), x.address(i) + x.bytes()});
  }
  std::ranges::sort(regions, {},
                    [](const Region& r) { return std::tuple(r.begin, r.of, r.index); });
  for (const Region& next : regions) {
    const auto first_met = [&](std::vector<Region>& open) {
      std::erase_if(open, [&](const Region& region) { return region.end <= next.begin; });
      return std::ranges::find_if(open,
                                  [&](const Region& region) { return overlap(region, next); });
    };
    if (const auto met = first_met(outputs); met != outputs.end()) refuse_overlap(*met, next);
    if (next.of->name == 'c') {
      if (const auto met = first_met(inputs); met != inputs.end()) refuse_overlap(next, *met);
    }
    (next.of->name == 'c' ? outputs : inputs).push_back(next);
  }
}

// The usual strided call, which takes no time to clear however many matmuls it has.
bool plainly_apart(const std::vector<Stored>& all) {
  const Stored& c = all.back();
  if (c.batch.grouped() || (c.count() > 1 && c.matrices.stride * c.element < c.bytes()))
    return false;
  const auto end = [](const Stored& x) { return x.address(x.count() - 1) + x.bytes(); };
  return std::all_of(all.begin(), all.end() - 1, [&](const Stored& x) {
    return end(x) <= c.address(0) || end(c) <= x.address(0);
  });
}

}  // namespace

void check(Types types, std::span<const Batch> batches) {
  std::vector<Stored> used;
  for (const Batch& batch : batches) {
    check_product(types, batch);
    for (const Stored& x : stored(types, batch)) {
      check_matrices(x, x.element / (types.complex() ? 2 : 1));
      if (x.used()) used.push_back(x);
    }
  }
  if (!used.empty() && !plainly_apart(used)) check_overlaps(used);
}

}  // namespace weft::blas
