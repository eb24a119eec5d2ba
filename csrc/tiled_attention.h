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

// Transposes each four by four block of four vectors.
VLM_INLINE void transpose(Vec* x) {
  const Vec a = shuffle<0, 4, 1, 5>(x[0], x[1]), b = shuffle<2, 6, 3, 7>(x[0], x[1]);
  const Vec c = shuffle<0, 4, 1, 5>(x[2], x[3]), d = shuffle<2, 6, 3, 7>(x[2], x[3]);
  x[0] = shuffle<0, 1, 4, 5>(a, c), x[1] = shuffle<2, 3, 6, 7>(a, c);
  x[2] = shuffle<0, 1, 4, 5>(b, d), x[3] = shuffle<2, 3, 6, 7>(b, d);
}

// A vector from groups of four floats that lie `step` apart.
template <int Lanes>
VLM_INLINE auto load_fours(const float* from, Int step) {
  if constexpr (Lanes == 4) {
    return read<Four>(from);
  } else {
    const auto low = load_fours<Lanes / 2>(from, step), high = load_fours<Lanes / 2>(from + Lanes / 8 * step, step);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) { return __builtin_shufflevector(low, high, Lane...); }
    (std::make_integer_sequence<int, Lanes>{});
  }
}

// As many queries as a tile is wide.
class Band {
 public:
  using Row = Vec[kTileVectors];

  // `memory` is two rows for each element of a padded head.
  Band(const Attention& a, Queries queries, const Visibility& visible, Row* memory)
      : a(a), queries(queries), q(memory), out(memory + padded_size(a)) {
    const Int group = group_size(a);
    const float scale = score_scale(a);
    std::memset(out, 0, padded_size(a) * sizeof(Row));
    const float* heads[kBandQueries];
    each_query([&](Int lane, Int token, Int head) {
      heads[lane] = fused_head(a, a.starts[queries.sequence] + token, head);
      prefetch_all(heads[lane], a.head_size);
      first_seen[lane] = visible.first(token);
      end_seen[lane] = visible.end(token);
    });
    each_block([&](Int lane, Int d) {
      Vec x[4];
      VLM_UNROLL for (int i = 0; i < 4; ++i) x[i] = load(heads[lane + i] + d, a.head_size - d) * scale;
      transpose(x);
      VLM_UNROLL for (int i = 0; i < kLanes; ++i) write(lanes(q[d + i]) + lane, four(x[i % 4], i / 4));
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
    const Int count = end - first, size = padded_size(a);
    Row scores[kChunkKeys], decay;
    in_pieces<kTileRows>(count, [&](Int key, auto rows) {
      multiply<rows.value>(keys + key * size, size, 1, q, a.head_size, nullptr, scores + key);
    });
    if (first < all.first || end > all.second) hide(scores, first, count);
    soften(scores, count, decay);
    in_pieces<kTileRows>(a.head_size, [&](Int d, auto rows) {
      multiply<rows.value>(values + d, 1, size, scores, count, decay, out + d);
    });
  }

  void finish() {
    float* heads[kBandQueries];
    each_query([&](Int lane, Int token, Int head) {
      heads[lane] = output_head(a, a.starts[queries.sequence] + token, head);
      prefetch_all(heads[lane], a.head_size);
    });
    for (int v = 0; v < kTileVectors; ++v) {
      const Vec factor = 1.0f / total[v];
      for (Int d = 0; d < a.head_size; ++d) out[d][v] *= factor;
    }
    each_block([&](Int lane, Int d) {
      Vec x[4];
      VLM_UNROLL for (int i = 0; i < 4; ++i) x[i] = load_fours<kLanes>(lanes(out[d + i]) + lane, 4 * kBandQueries);
      transpose(x);
      VLM_UNROLL for (int i = 0; i < 4; ++i) store(heads[lane + i] + d, x[i], a.head_size - d);
    });
  }

 private:
  static float* lanes(Row& row) { return reinterpret_cast<float*>(row); }

  // Lanes to spare repeat the last query.
  void each_query(auto body) const {
    const Int group = group_size(a);
    for (Int lane = 0; lane < kBandQueries; ++lane) {
      const Int i = std::min(queries.first + lane, queries.end - 1);
      body(lane, i / group, queries.head * group + i % group);
    }
  }

  // Calls body(lane, d) for each block of four queries and a vector of their elements.
  VLM_INLINE void each_block(auto body) const {
    for (Int lane = 0; lane < kBandQueries; lane += 4)
      for (Int d = 0; d < a.head_size; d += kLanes) body(lane, d);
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
  const Int size = padded_size(a), chunk = kChunkKeys * size, group = group_size(a);
  const Int band_count = ceil_div(queries.end - queries.first, kBandQueries);
  float* keys = scratch(2 * chunk + band_count * 2 * size * kBandQueries);
  float* values = keys + chunk;
  Band::Row* memory = reinterpret_cast<Band::Row*>(values + chunk);

  std::vector<Band> bands;
  bands.reserve(band_count);
  for (Int first = queries.first; first < queries.end; first += kBandQueries, memory += 2 * size) {
    const Queries band{queries.sequence, queries.head, first, std::min(queries.end, first + kBandQueries)};
    bands.emplace_back(a, band, visible, memory);
  }

  const Int end = visible.end((queries.end - 1) / group);
  for (Int first = visible.first(queries.first / group) / kChunkKeys * kChunkKeys; first < end; first += kChunkKeys) {
    const Int chunk_end = std::min(end, first + kChunkKeys);
    context.each(first, chunk_end, [&](Int position, Int count, const auto* key, const auto* value) {
      const Int at = (position - first) * size;
      for (Int i = 0; i < count * size; i += kPair) {
        context.widen(kKeys, key, i, reinterpret_cast<Vec*>(keys + at + i));
        context.widen(kValues, value, i, reinterpret_cast<Vec*>(values + at + i));
      }
    });
    for (Band& band : bands) band.attend(keys, values, first, chunk_end);
  }
  for (Band& band : bands) band.finish();
}

}  // namespace vlm
