// The rows of a product's input, in the type that its weights are multiplied by.
#pragma once

#include "panels.h"
#include "team.h"

namespace vlm {

template <class W>
struct Inputs {
  const typename Product<W>::Input* data;
  Int stride;
  const float* scales;  // of integer rows
};

// The room, in floats, that an input row takes once it is rounded to 16 bits.
inline Int rounded_row_floats(const Linear& op) { return round_up(op.matrix.in_features, kLanes) / 2; }

// Rounds a row to 16-bit integers and returns their scale, which is not finite if the row is not.
// The scale also holds the sum of magnitudes to 2^23. Rounding at most doubles that and a weight is at most 127,
// so no sum of products, however long, overflows 32 bits.
inline float quantize(const float* x, Int width, float* to) {
  Vec largest{}, total{};
  for (Int k = 0; k < width; k += kLanes) {
    const Vec magnitude = abs(load(x + k, width - k));
    largest = max(largest, magnitude);
    total += magnitude * 0x1p-23f;
  }
  const float scale = std::max({sum(total), max(largest) / 32767, std::numeric_limits<float>::min()});
  const float inverse = 1 / scale;
  for (Int k = 0; k < width; k += kLanes) {
    write(to + k / 2, __builtin_convertvector(to_int16(load(x + k, width - k) * inverse), Halves));
  }
  return scale;
}

// Every thread calls this. Rounded rows are left in the team's workspace.
template <class W>
Inputs<W> prepare(const Linear& op, Worker& worker) {
  const Int width = op.matrix.in_features;
  if constexpr (kDotProduct<W>) {
    const Int stride = rounded_row_floats(op);
    float *rounded = worker.team.workspace, *scales = rounded + op.rows * stride;
    worker.share(op.rows, 8, [&](Int row) {
      const float* x = op.x + row * width;
      float* to = rounded + row * stride;
      if constexpr (kScaled<W>) {
        scales[row] = quantize(x, width, to);
      } else {
        for (Int k = 0; k < width; k += kLanes) store(reinterpret_cast<BFloat16*>(to + k / 2), load(x + k, width - k));
      }
    });
    return {reinterpret_cast<const typename Product<W>::Input*>(rounded), stride, kScaled<W> ? scales : nullptr};
  } else {
    return {op.x, width, nullptr};
  }
}

}  // namespace vlm
