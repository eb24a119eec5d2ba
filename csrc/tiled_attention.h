// Attention for many queries, a chunk of keys at a time with a running softmax.
//
// Each lane is a query. So the softmax needs no sums across lanes, any head size fits, and keys and values are
// only ever broadcast. Chunks start at fixed positions, so a result does not depend on how queries were divided.
#pragma once

#include "heads.h"
#include "team.h"
#include "tile.h"

namespace vlm {

constexpr Int kBandQueries = kTileVectors * kLanes;
constexpr Int kChunkKeys = 192;

// Some of the queries of one sequence and KV head, numbered by token and then by head within the group.
struct Queries {
  Int sequence, head, first, end;
};

// The positions that a sequence's tokens see: from `behind` before their own to `ahead` after it.
struct Visibility {
  Int first_position, length, behind, ahead;

  Int first(Int token) const { return std::max<Int>(0, first_position + token - behind); }
  Int end(Int token) const { return std::min(length, first_position + token + ahead + 1); }
};

// As many queries as a tile is wide.
class Band {
 public:
  using Row = Vec[kTileVectors];

  // `memory` is two rows for each element of a head.
  Band(const Attention& a, Queries queries, const Visibility& visible, Row* memory)
      : a(a), queries(queries), q(memory), out(memory + a.head_size) {
    const Int group = group_size(a);
    const float scale = score_scale(a);
    std::memset(memory, 0, 2 * a.head_size * sizeof(Row));
    each_query([&](Int lane, Int token, Int head) {
      const float* query = fused_head(a, a.starts[queries.sequence] + token, head);
      for (Int d = 0; d < a.head_size; ++d) lanes(q[d])[lane] = query[d] * scale;
      first_seen[lane] = visible.first(token);
      end_seen[lane] = visible.end(token);
    });
    const Int first_token = queries.first / group, last_token = (queries.end - 1) / group;
    any = {visible.first(first_token), visible.end(last_token)};
    all = {visible.first(last_token), visible.end(first_token)};
    // Finite, so that a chunk that is hidden from a query gives it zeros and not NaN.
    for (Vec& x : largest) x = splat(std::numeric_limits<float>::lowest());
  }

  // `keys` and `values` hold positions `first` to `end`, `padded_size` apart.
  void attend(const float* keys, const float* values, Int first, Int end) {
    end = std::min(end, any.second);
    if (end <= std::max(first, any.first)) return;
    const Int count = end - first, stride = padded_size(a);
    Row scores[kChunkKeys], decay;
    in_pieces<kTileRows>(count, [&](Int key, auto rows) {
      multiply<rows.value>(keys + key * stride, stride, 1, q, a.head_size, nullptr, scores + key);
    });
    if (first < all.first || end > all.second) hide(scores, first, count);
    soften(scores, count, decay);
    in_pieces<kTileRows>(a.head_size, [&](Int d, auto rows) {
      multiply<rows.value>(values + d, 1, stride, scores, count, decay, out + d);
    });
  }

  void finish() {
    for (Int d = 0; d < a.head_size; ++d)
      for (int v = 0; v < kTileVectors; ++v) out[d][v] /= total[v];
    each_query([&](Int lane, Int token, Int head) {
      float* result = output_head(a, a.starts[queries.sequence] + token, head);
      for (Int d = 0; d < a.head_size; ++d) result[d] = lanes(out[d])[lane];
    });
  }

 private:
  static float* lanes(Row& row) { return reinterpret_cast<float*>(row); }

  void each_query(auto body) const {
    const Int group = group_size(a);
    for (Int i = queries.first; i < queries.end; ++i)
      body(i - queries.first, i / group, queries.head * group + i % group);
  }

  // result = result * decay + left @ right; with no decay, just the product.
  template <int Rows>
  [[gnu::noinline]] static void multiply(const float* left, Int row_stride, Int step, const Row* right, Int depth,
                                         const Vec* decay, Row* result) {
    Tile<Rows, kTileVectors> tile;
    tile.each([&](Vec& sum, int row, int v) { sum = decay ? result[row][v] * decay[v] : Vec{}; });
    VLM_UNROLL_FOUR for (Int k = 0; k < depth; ++k) tile.add(left + k * step, row_stride, right[k]);
    tile.each([&](Vec sum, int row, int v) { result[row][v] = sum; });
  }

  void hide(Row* scores, Int first, Int count) const {
    for (int v = 0; v < kTileVectors; ++v) {
      const Ints from = read<Ints>(first_seen + v * kLanes), to = read<Ints>(end_seen + v * kLanes);
      for (Int key = 0; key < count; ++key) {
        const int32_t position = first + key;
        const Ints seen = (from <= position) & (position < to);
        scores[key][v] = seen ? scores[key][v] : splat(-kInfinity);
      }
    }
  }

  // Turns scores into weights, and says how much the weights of earlier chunks shrink.
  void soften(Row* scores, Int count, Row& decay) {
    Row top, mass{};
    std::copy_n(largest, kTileVectors, top);
    for (Int key = 0; key < count; ++key)
      VLM_UNROLL for (int v = 0; v < kTileVectors; ++v) top[v] = max(top[v], scores[key][v]);
    for (Int key = 0; key < count; ++key)
      VLM_UNROLL for (int v = 0; v < kTileVectors; ++v) mass[v] += scores[key][v] = exp2(scores[key][v] - top[v]);
    for (int v = 0; v < kTileVectors; ++v) {
      decay[v] = exp2(largest[v] - top[v]);
      total[v] = fma(total[v], decay[v], mass[v]);
      largest[v] = top[v];
    }
  }

  const Attention& a;
  Queries queries;
  Row *q, *out;
  Row largest, total{};
  int32_t first_seen[kBandQueries]{}, end_seen[kBandQueries]{};
  std::pair<Int, Int> any, all;  // the positions that any query sees, and that all do
};

// Each chunk is widened into adjacent floats once, and then serves every band.
void attend_tiled(const Attention& a, Queries queries, const Visibility& visible, const auto& context) {
  const Int stride = padded_size(a), chunk = kChunkKeys * stride, group = group_size(a);
  const Int band_count = ceil_div(queries.end - queries.first, kBandQueries);
  float* keys = scratch(2 * chunk + band_count * 2 * a.head_size * kBandQueries);
  float* values = keys + chunk;
  Band::Row* memory = reinterpret_cast<Band::Row*>(values + chunk);

  std::vector<Band> bands;
  bands.reserve(band_count);
  for (Int first = queries.first; first < queries.end; first += kBandQueries, memory += 2 * a.head_size) {
    const Queries band{queries.sequence, queries.head, first, std::min(queries.end, first + kBandQueries)};
    bands.emplace_back(a, band, visible, memory);
  }

  const Int end = visible.end((queries.end - 1) / group);
  for (Int first = visible.first(queries.first / group) / kChunkKeys * kChunkKeys; first < end; first += kChunkKeys) {
    const Int chunk_end = std::min(end, first + kChunkKeys);
    context.each(first, chunk_end, [&](Int position, Int count, const auto* key, const auto* value) {
      const Int at = (position - first) * stride;
      for (Int i = 0; i < count * stride; i += kPair) {
        context.widen(key, i, reinterpret_cast<Vec*>(keys + at + i));
        context.widen(value, i, reinterpret_cast<Vec*>(values + at + i));
      }
    });
    for (Band& band : bands) band.attend(keys, values, first, chunk_end);
  }
  for (Band& band : bands) band.finish();
}

}  // namespace vlm
