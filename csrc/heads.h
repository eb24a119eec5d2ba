// Where attention finds its heads: in the fused rows of a step, or in the paged cache.
#pragma once

#include <cmath>

#include "functions.h"

namespace vlm {

inline Int group_size(const Attention& a) { return a.query_heads / a.kv_heads; }
inline Int padded_size(const Attention& a) { return round_up(a.head_size, kLanes); }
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

// A context is what one KV head of one sequence can attend to. `each(first, end, body)` calls
// body(position, count, keys, values) for runs of adjacent heads, `padded_size` apart.
struct FusedContext {
  const Attention& attention;
  Int sequence, head;

  static VLM_INLINE Vec read(const float* from, Int available) { return load(from, available); }

  void each(Int first, Int end, auto body) const {
    const Attention& a = attention;
    for (Int position = first; position < end; ++position) {
      const float* key = fused_head(a, a.starts[sequence] + position, a.query_heads + head);
      body(position, 1, key, key + a.kv_heads * a.head_size);
    }
  }
};

template <class T>
struct PagedContext {
  const PagedAttention& op;
  Int sequence, head;

  static VLM_INLINE Vec read(const T* from, Int) { return load(from); }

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
