// The register tile under every matrix product.
#pragma once

#include <type_traits>

#include "dot.h"

namespace vlm {

// Three quarters of the registers hold sums, and the rest hold operands.
constexpr int kTileRows = 6;
constexpr int kTileVectors = VLM_REGISTERS / 8;

// Each sum takes its terms in order, so a result does not depend on the shape of the tile that made it.
template <int Rows, int Vectors, class Sum = Vec>
struct Tile {
  Sum sums[Rows][Vectors];

  // Calls body(sum, row, vector) for every sum.
  VLM_INLINE void each(auto body) {
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) body(sums[row][v], row, v);
    }
  }

  // Adds the outer product of a strided column and a row of vectors.
  VLM_INLINE void add(const auto* column, Int stride, const auto* vectors) {
    VLM_UNROLL for (int row = 0; row < Rows; ++row) {
      const auto factor = splat(column[row * stride]);
      VLM_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(factor, vectors[v], sums[row][v]);
    }
  }
};

// Calls `body` with a count from 1 to Max as a compile-time constant.
template <int Max>
VLM_INLINE void with_constant(Int count, auto&& body) {
  if (count == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

// Covers `count` with the fewest pieces of at most Max, as equal as can be, since a thin tile stalls.
// Calls body(first, size), with the size as a compile-time constant.
template <int Max>
VLM_INLINE void in_pieces(Int count, auto&& body) {
  if (count == 0) return;
  const Int pieces = ceil_div(count, Max), small = count / pieces, larger = count % pieces;
  for (Int piece = 0; piece < pieces; ++piece) {
    const Int first = piece * small + std::min(piece, larger);
    with_constant<Max>(small + (piece < larger), [&](auto size) { body(first, size); });
  }
}

}  // namespace vlm
