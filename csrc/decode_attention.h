// Attention for one new token, straight from the cache.
//
// A context is cut into spans at fixed positions, whatever the number of threads. Each span gives a partial result
// for every query head of its group, and these are merged afterwards.
#pragma once

#include "heads.h"
#include "team.h"
#include "tile.h"

namespace vlm {

constexpr Int kSpanKeys = 256;
constexpr int kSpanHeads = 4;  // query heads that share one widening of a key or value

struct Span {
  Int sequence, first, end;
};

// A partial result is the weighted sum of values, then the largest score, then the sum of weights.
inline Int partial_size(const Attention& a) { return padded_size(a) + kLanes; }

using Scores = float[kSpanKeys + kLanes];

template <int Heads, int Keys, class T>
VLM_INLINE void score_keys(const float* queries, const T* keys, const T* values, Int stride, Scores* scores, Int at) {
  Tile<Heads, Keys> tile{};
  for (Int d = 0; d < stride; d += kPair) {
    Vec key[Keys][2];
    prefetch(values + d * Keys);
    prefetch(keys + d * Keys, kNearBytes);
    VLM_UNROLL for (int k = 0; k < Keys; ++k) load_pair(keys + k * stride + d, key[k]);
    tile.each([&](Vec& dot, int head, int k) {
      const float* query = queries + head * stride + d;
      dot = fma(load(query + kLanes), key[k][1], fma(load(query), key[k][0], dot));
    });
  }
  tile.each([&](Vec dot, int head, int k) { scores[head][at + k] = sum(dot); });
}

// Turns scores into weights, and writes the largest score and the sum of weights to `summary`.
inline void soften(Scores& scores, Int count, float* summary) {
  store(scores + count, splat(-kInfinity));
  Vec top = splat(-kInfinity), mass{};
  for (Int i = 0; i < count; i += kLanes) top = max(top, load(scores + i));
  const float largest = max(top);
  for (Int i = 0; i < count; i += kLanes) {
    const Vec weights = exp2(load(scores + i) - largest);
    store(scores + i, weights);
    mass += weights;
  }
  summary[0] = largest;
  summary[1] = sum(mass);
}

template <int Heads, int Vectors, class T>
VLM_INLINE void add_values(const float* weights, const T* values, Int count, Int stride, float* out, Int out_stride) {
  Tile<Heads, Vectors> tile;
  tile.each([&](Vec& sum, int head, int v) { sum = load(out + head * out_stride + v * kLanes); });
  for (Int key = 0; key < count; ++key) {
    Vec value[Vectors];
    VLM_UNROLL for (int v = 0; v < Vectors; v += 2) load_pair(values + key * stride + v * kLanes, value + v);
    tile.add(weights + key, std::extent_v<Scores>, value);
  }
  tile.each([&](Vec sum, int head, int v) { store(out + head * out_stride + v * kLanes, sum); });
}

template <int Heads, class T>
void attend_span(const PagedContext<T>& context, Span span, Int first_head, float* partials) {
  const Attention& a = context.op.attention;
  const Int stride = padded_size(a), out_stride = partial_size(a);
  const float scale = score_scale(a);
  float* queries = scratch(Heads * stride);
  for (int head = 0; head < Heads; ++head) {
    const float* query = fused_head(a, a.starts[span.sequence], first_head + head);
    for (Int d = 0; d < stride; d += kLanes)
      store(queries + head * stride + d, load(query + d, a.head_size - d) * scale);
  }

  // The values are prefetched while their keys are scored.
  Scores scores[Heads];
  context.each(span.first, span.end, [&](Int position, Int count, const T* keys, const T* values) {
    in_pieces<2>(count, [&](Int key, auto size) {
      const Int at = key * stride;
      score_keys<Heads, size.value>(queries, keys + at, values + at, stride, scores, position - span.first + key);
    });
  });

  std::fill_n(partials, Heads * out_stride, 0.0f);
  for (int head = 0; head < Heads; ++head)
    soften(scores[head], span.end - span.first, partials + head * out_stride + stride);

  context.each(span.first, span.end, [&](Int position, Int count, const T*, const T* values) {
    constexpr int kMostPairs = Heads <= 2 ? 2 : kTileVectors / 2;
    in_pieces<kMostPairs>(stride / kPair, [&](Int pair, auto pairs) {
      const Int d = pair * kPair;
      const float* weights = scores[0] + position - span.first;
      add_values<Heads, 2 * pairs.value>(weights, values + d, count, stride, partials + d, out_stride);
    });
  });
}

// Merges one head's `count` partial results, which lie `step` apart.
inline void merge_spans(const Attention& a, float* partials, Int count, Int step, float* out) {
  const Int stride = padded_size(a);
  float largest = -kInfinity, total = 0;
  for (Int i = 0; i < count; ++i) largest = std::max(largest, partials[i * step + stride]);
  for (Int i = 0; i < count; ++i) {
    const float* partial = partials + i * step;
    const Vec weight = exp2(splat(partial[stride] - largest));
    total += weight[0] * partial[stride + 1];
    for (Int d = 0; d < stride; d += kLanes)
      store(partials + d, fma(load(partial + d), weight, i ? load(partials + d) : Vec{}));
  }
  for (Int d = 0; d < stride; d += kLanes) store(out + d, load(partials + d) / total, a.head_size - d);
}

}  // namespace vlm
