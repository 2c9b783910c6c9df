#pragma once

// Operations that fill, move and add up values. Each takes fp32 and bf16.

#include "core/random.h"
#include "ops/signature.h"

namespace weft::ops {

struct Fill {
  Tensor out;
  float value = 0;
  Signature signature();
};

// out[r, c] = stddev * key.normal(first + r * pitch + c), so that `out` can be a piece of a whole.
struct FillNormal {
  Tensor out;
  RandomKey key;
  float stddev = 1;
  int64_t first = 0, pitch = 0;
  Signature signature();
};

// out (+)= in. The types may differ.
struct Copy {
  Tensor in, out;
  bool accumulate = false;
  Signature signature();
};

// out[i] (+)= table[index[i]]. An index outside the table stands for a row of zeros.
struct GatherRows {
  Tensor table;
  Tensor index;  // int32 [1, out.rows]
  Tensor out;
  bool accumulate = false;
  Signature signature();
};

// table[index[i]] += in[i], for each index inside the table: GatherRows' backward.
struct ScatterRows {
  Tensor in;
  Tensor index;
  Tensor table;  // fp32
  Signature signature();
};

// out[c] += the sum of in's column c.
struct ColumnSum {
  Tensor in;
  Tensor out;  // fp32 [1, in.cols]
  Signature signature();
};

// out += the sum of in's values, or of their squares.
struct Sum {
  Tensor in;   // fp32 [1, n]
  Tensor out;  // fp32 [1, 1]
  bool squares = false;
  Signature signature();
};

}  // namespace weft::ops
