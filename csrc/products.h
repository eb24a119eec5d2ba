// What the matrix products of all formats share.
#pragma once

#include "functions.h"
#include "inputs.h"
#include "tile.h"

namespace vlm {

// Applies a panel's scales if they are still due, then bias, activation, gate and residual, and writes the result.
// One that `streams` needs whole, aligned vectors and no residual.
class Epilogue {
 public:
  VLM_INLINE Epilogue(const Linear& op, Int panel, bool scaled, bool streams = false)
      : width(op.matrix.out_features),
        column(panel * outputs_per_panel(op.matrix)),
        activation(op.activation),
        gated(op.matrix.gated),
        streams(streams),
        residual(op.residual),
        out(op.out) {
    if (scaled) load_pair(group_scales(op.matrix, panel), scales);
    if (op.bias) load_pair(op.bias + panel * kPanelWidth, bias);
  }

  VLM_INLINE void operator()(Int row, Vec first, Vec second) const {
    const Int at = row * width + column, left = width - column;
    first = activate(fma(first, scales[0], bias[0]), activation), second = fma(second, scales[1], bias[1]);
    emit(at, gated ? first * second : first, left);
    if (!gated && left > kLanes) emit(at + kLanes, activate(second, activation), left - kLanes);
  }

  template <CacheLevel Level>
  VLM_INLINE void prefetch_row(Int row) const {
    for (Int i = 0; i < (gated ? kLanes : kPanelWidth); i += kCacheLine / sizeof(float)) {
      prefetch<Level>(out + row * width + column + i);
      if (residual) prefetch<Level>(residual + row * width + column + i);
    }
  }

 private:
  VLM_INLINE void emit(Int at, Vec y, Int available) const {
    if (streams) return stream(out + at, y);
    store(out + at, residual ? y + load(residual + at, available) : y, available);
  }

  Int width, column;
  Activation activation;
  bool gated, streams;
  const float* residual;
  float* out;
  Vec scales[2] = {splat(1), splat(1)}, bias[2] = {};
};

// `sums` has a pair of vectors for each row.
[[gnu::noinline]] inline void epilogue(const Linear& op, const Vec* sums, Range rows, Int panel, bool scaled) {
  const Epilogue finish(op, panel, scaled);
  for (Int row = rows.first; row < rows.end; ++row, sums += 2) finish(row, sums[0], sums[1]);
}

// One task of a product with an FP8 matrix, on vector instructions.
void multiply_fp8(const Linear& op, const Inputs<Fp8>& inputs, Range rows, Range panels);
void multiply_fp8(const Linear& op, const Inputs<Fp8x2>& inputs, Range rows, Range panels);

// Some panels of a product, on AMX. Every thread calls it.
template <class W>
void multiply_on_amx(const Linear& op, Worker& worker, Range panels);

}  // namespace vlm
