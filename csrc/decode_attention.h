// Attention for one new token, straight from the cache.
//
// A context is cut into spans at fixed positions, whatever the number of threads. Each span gives a partial result
// for every query head of its group, and these are merged afterwards.
#pragma once

#include "heads.h"
#include "team.h"
#include "tile.h"

namespace vlm {

// A span starts with a wait for memory, so a context long enough to keep threads busy has longer ones.
constexpr Int kMinSpanKeys = 256, kMaxSpanKeys = 512;
constexpr int kSpanHeads = 4;  // query heads that share one widening of a key or value
constexpr int kStreams = 4;
constexpr Int kRowsAhead = 16;  // how far ahead to prefetch

struct Span {
  Int sequence, first, end;
  Int parts;  // how many spans its context has
};

// A partial result is the weighted sum of values, then the largest score, then the sum of weights.
inline Int partial_size(const Attention& a) { return padded_size(a) + kLanes; }

constexpr Int kScores = kMaxSpanKeys + kPair;  // from one head's scores to the next's

// In each group of four lanes: the sums of neighbours in `a`, then in `b`.
VLM_INLINE Vec fold(Vec a, Vec b) { return shuffle<0, 2, 4, 6>(a, b) + shuffle<1, 3, 5, 7>(a, b); }

// Leaves each head's products with two keys folded into one vector.
template <int Heads, class T>
VLM_INLINE void multiply_keys(const float* queries, Int step, const T* const* keys, Int size, Vec* folded) {
  Tile<Heads, 2> tile{};
  for (Int d = 0; d < size; d += kPair, queries += step) {
    Vec key[2][2];
    VLM_UNROLL for (int k = 0; k < 2; ++k) {
      prefetch_all(keys[k + kRowsAhead] + d, kPair);
      load_pair(keys[k] + d, key[k]);
    }
    tile.each([&](Vec& dot, int head, int k) {
      const float* query = queries + head * kPair;
      dot = fma(load(query + kLanes), key[k][1], fma(load(query), key[k][0], dot));
    });
  }
  VLM_UNROLL for (int head = 0; head < Heads; ++head) folded[head] = fold(tile.sums[head][0], tile.sums[head][1]);
}

// Scores keys in fours, which share their sums across lanes.
// `queries` has a pair of vectors for each head, and the next pairs `step` further on.
template <int Heads, class T>
[[gnu::noinline]] void score_keys(const float* queries, Int step, const T* const* keys, Int count, Int size,
                                  float* scores) {
  for (Int key = 0; key < count; key += 4) {
    Vec first[Heads], second[Heads];
    multiply_keys<Heads>(queries, step, keys + key, size, first);
    multiply_keys<Heads>(queries, step, keys + key + 2, size, second);
    VLM_UNROLL for (int head = 0; head < Heads; ++head) {
      const Vec sums = fold(first[head], second[head]);
      Four total = four(sums, 0);
      VLM_UNROLL for (int i = 1; i < kLanes / 4; ++i) total += four(sums, i);
      write(scores + head * kScores + key, total);
    }
  }
}

// Turns scores into weights, and writes the largest score and the sum of weights to `summary`.
inline void soften(float* scores, Int count, float* summary) {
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

// Adds an even number of weighted values to `out`. Registers allowing, odd ones have sums of their own,
// so that no sum waits for its last term.
template <int Heads, class T>
[[gnu::noinline]] void add_values(const float* weights, const T* const* values, Int count, Int size, float* out,
                                  Int out_stride) {
  constexpr int kTiles = 4 * Heads <= kTileRows * kTileVectors ? 2 : 1;
  for (Int d = 0; d < size; d += kPair) {
    Tile<Heads, 2> tiles[2] = {};
    for (Int key = 0; key < count; key += 2) {
      VLM_UNROLL for (int odd = 0; odd < 2; ++odd) {
        Vec value[2];
        prefetch_all(values[key + odd + kRowsAhead] + d, kPair);
        load_pair(values[key + odd] + d, value);
        tiles[odd % kTiles].add(weights + key + odd, kScores, value);
      }
    }
    tiles[0].each([&](Vec sum, int head, int v) {
      float* to = out + head * out_stride + d + v * kLanes;
      store(to, load(to) + (sum + tiles[1].sums[head][v]));
    });
  }
}

// Lists a span's keys, then its values, so that one prefetch runs on through blocks and from one pass into the next.
// Their order is free, and takes turns among parts of the span, since a core reads several streams faster than one.
template <class T>
void list_rows(const PagedContext<T>& context, Span span, const T** rows) {
  const Int count = span.end - span.first, part = count / kStreams, padded = round_up(count, 4);
  const Int size = padded_size(context.op.attention);
  const auto list = [&](Int first, Int end, Int at, Int step) {
    context.each(span.first + first, span.first + end, [&](Int, Int run, const T* key, const T* value) {
      for (; run > 0; --run, at += step, key += size, value += size) rows[at] = key, rows[padded + at] = value;
    });
  };
  for (Int stream = 0; stream < kStreams; ++stream) list(stream * part, (stream + 1) * part, stream, kStreams);
  list(kStreams * part, count, kStreams * part, 1);
  // The repeats get no weight.
  std::fill(rows + count, rows + padded, rows[count - 1]);
  std::fill(rows + padded + count, rows + 2 * padded + kRowsAhead, rows[padded + count - 1]);
}

template <class T>
void attend_span(const PagedContext<T>& context, Span span, float* partials) {
  const Attention& a = context.op.attention;
  const Int size = padded_size(a), group = group_size(a), out_stride = partial_size(a);
  const Int count = span.end - span.first, padded = round_up(count, 4);
  const T* rows[2 * kMaxSpanKeys + kRowsAhead];
  list_rows(context, span, rows);
  for (Int row = 0; row < kRowsAhead; ++row) prefetch_all(rows[row], size);

  float* queries = scratch(group * (size + kScores));
  float* scores = queries + group * size;
  const float scale = score_scale(a) * context.factor(kKeys);
  for (Int head = 0; head < group; ++head) {
    for (Int d = 0; d < size; d += kPair) {
      Vec pair[2];
      load_padded(a, fused_head(a, a.starts[span.sequence], context.head * group + head), d, pair);
      for (Vec& x : pair) x *= scale;
      store_pair(queries + d * group + head * kPair, pair);
    }
  }

  // A few rows at a time, so that they stay in the L1 cache for all heads.
  const auto each_tile = [&](auto body) {
    for (Int key = 0; key < padded; key += kRowsAhead)
      in_pieces<kSpanHeads>(group,
                            [&](Int head, auto heads) { body(key, std::min(kRowsAhead, padded - key), head, heads); });
  };
  each_tile([&](Int key, Int keys, Int head, auto heads) {
    score_keys<heads.value>(queries + head * kPair, group * kPair, rows + key, keys, size,
                            scores + head * kScores + key);
  });
  std::fill_n(partials, group * out_stride, 0.0f);
  for (Int head = 0; head < group; ++head) soften(scores + head * kScores, count, partials + head * out_stride + size);
  each_tile([&](Int key, Int keys, Int head, auto heads) {
    add_values<heads.value>(scores + head * kScores + key, rows + padded + key, keys, size,
                            partials + head * out_stride, out_stride);
  });
  if constexpr (kIsFp8<T>) {
    const float factor = context.factor(kValues);
    for (float* out = partials; out < partials + group * out_stride; out += out_stride)
      for (Int d = 0; d < size; d += kLanes) store(out + d, load(out + d) * factor);
  }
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
