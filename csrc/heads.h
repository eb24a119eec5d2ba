// Where attention finds its heads: in the fused rows of a step, or in the paged cache.
#pragma once

#include <cmath>

#include "fp8.h"
#include "functions.h"

namespace vlm {

inline Int group_size(const Attention& a) { return a.query_heads / a.kv_heads; }
inline Int padded_size(const Attention& a) { return round_up(a.head_size, kPair); }
inline Int fused_width(const Attention& a) { return (a.query_heads + 2 * a.kv_heads) * a.head_size; }

// Scores are kept in base 2, which saves a multiplication in each exponential.
inline float score_scale(const Attention& a) { return kLog2E / std::sqrt(double(a.head_size)); }

// Heads are numbered through the row: queries, keys, values.
inline float* fused_head(const Attention& a, Int token, Int head) {
  return a.qkv + token * fused_width(a) + head * a.head_size;
}

inline float* output_head(const Attention& a, Int token, Int head) {
  return a.out + (token * a.query_heads + head) * a.head_size;
}

template <class T>
VLM_INLINE void prefetch_all(const T* from, Int count) {
  for (Int byte = 0; byte < count * Int(sizeof(T)); byte += kCacheLine) prefetch(from, byte);
}

// Two vectors of a head, from element `d`, with zeros past its end.
VLM_INLINE void load_padded(const Attention& a, const float* head, Int d, Vec* pair) {
  pair[0] = load(head + d, a.head_size - d);
  pair[1] = load(head + d + kLanes, a.head_size - d - kLanes);
}

enum Side { kKeys, kValues };

inline float cache_scale(const PagedAttention& op, Side side, Int head) {
  return op.cache.scales[side * op.attention.kv_heads + head];
}

// A context is what one KV head of one sequence can attend to. `each(first, end, body)` calls
// body(position, count, keys, values) for runs of adjacent heads, `padded_size` apart.
struct FusedContext {
  static constexpr Int kRowsAhead = 6;

  const Attention& attention;
  Int sequence, head;

  VLM_INLINE void widen(Side, const float* from, Int at, Vec* pair) const { load_padded(attention, from, at, pair); }

  void each(Int first, Int end, auto body) const {
    const Attention& a = attention;
    for (Int position = first; position < end; ++position) {
      const float* key = fused_head(a, a.starts[sequence] + position, a.query_heads + head);
      const float* value = key + a.kv_heads * a.head_size;
      // Rows lie too far apart for the hardware to see a stream.
      for (Int byte = 0; byte < a.head_size * 4; byte += kCacheLine) {
        prefetch(key, kRowsAhead * fused_width(a) * 4 + byte);
        prefetch(value, kRowsAhead * fused_width(a) * 4 + byte);
      }
      body(position, 1, key, value);
    }
  }
};

template <class T>
struct PagedContext {
  const PagedAttention& op;
  Int sequence, head;

  // What the result of `load_pair` must be multiplied by.
  VLM_INLINE float factor(Side side) const { return kIsFp8<T> ? cache_scale(op, side, head) * kFp8BiasFactor : 1; }

  VLM_INLINE void widen(Side side, const T* from, Int at, Vec* pair) const {
    load_pair(from + at, pair);
    if constexpr (kIsFp8<T>) pair[0] *= factor(side), pair[1] *= factor(side);
  }

  VLM_INLINE void each(Int first, Int end, auto body) const {
    const Cache& cache = op.cache;
    const int32_t* block = op.block_tables + sequence * op.table_stride + first / cache.block_size;
    for (Int position = first, offset = first % cache.block_size; position < end; offset = 0, ++block) {
      const Int count = std::min(cache.block_size - offset, end - position);
      const Int at = (head * cache.slots + *block * cache.block_size + offset) * padded_size(op.attention);
      body(position, count, static_cast<const T*>(cache.keys) + at, static_cast<const T*>(cache.values) + at);
      position += count;
    }
  }
};

}  // namespace vlm
