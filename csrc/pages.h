// Keys and values as attention multiplies them: in pages of sixteen positions of one head. In a page of keys each lane
// is a position, and in a page of values an element of the head, so neither product needs a sum across lanes.
// The KV cache is stored in pages. A tower's keys and values are copied into them from the rows of its step.
#pragma once

#include <cmath>

#include "amx.h"
#include "fp8.h"

namespace vlm {

constexpr Int kPageKeys = 16;

inline Int group_size(const Attention& a) { return a.query_heads / a.kv_heads; }
inline Int padded_size(const Attention& a) { return round_up(a.head_size, kPair); }
inline Int page_size(const Attention& a) { return kPageKeys * padded_size(a); }
inline Int fused_kv_heads(const Attention& a) { return a.only_queries ? 0 : a.kv_heads; }
inline Int fused_width(const Attention& a) { return (a.query_heads + 2 * fused_kv_heads(a)) * a.head_size; }
inline Int token_count(const Attention& a, Int sequence) { return a.starts[sequence + 1] - a.starts[sequence]; }

// Heads are numbered through the row: queries, keys, values.
inline float* fused_head(const Attention& a, Int token, Int head) {
  return a.qkv + token * fused_width(a) + head * a.head_size;
}

enum Side { kKeys, kValues };

inline float* fused_head(const Attention& a, Int token, Side side, Int head) {
  return fused_head(a, token, a.query_heads + side * a.kv_heads + head);
}

// How many adjacent terms of a sum lie together in a lane. Dot-product instructions want two.
template <class T>
constexpr Int kTerms = std::is_same_v<T, BFloat16> || kIsFp8<T> ? 2 : 1;

// Where a page holds element `d` of a position.
template <class T>
VLM_INLINE Int place(Side side, Int size, size_t key, size_t d) {
  constexpr size_t kN = kTerms<T>;
  return side == kKeys ? (d / kN * kPageKeys + key) * kN + d % kN : (key / kN * size + d) * kN + key % kN;
}

// A context is what one KV head of one sequence can attend to.
//   `pages` lists the pages of some positions, and copies into `spare` those that cannot be read where they are.
//   Outside the context's blocks and past its end, keys may be anything and values are zero.
//   `sources` lists the pieces of memory that they come from, each of `source_bytes`, and returns the list's end.
//   `factor` is what they must be multiplied by.
template <class T>
struct FusedContext {
  using Element = T;

  const Attention& a;
  Int sequence, head;

  float factor(Side) const { return 1; }

  Int source_bytes() const { return 4 * a.head_size; }

  const void** sources(Side side, Range positions, const void** list) const {
    for (Int position = positions.first; position < std::min(positions.end, token_count(a, sequence)); ++position)
      *list++ = fused_head(a, a.starts[sequence] + position, side, head);
    return list;
  }

  void pages(Side side, Range positions, T* spare, const T** list) const {
    for (Int first = positions.first; first < positions.end; first += kPageKeys, spare += page_size(a)) {
      copy_page(side, first, spare);
      *list++ = spare;
    }
  }

  void copy_page(Side side, Int first, T* to) const {
    const float* rows[kPageKeys];
    const Int present = token_count(a, sequence) - first, size = padded_size(a);
    for (Int key = 0; key < kPageKeys; ++key)
      rows[key] = fused_head(a, a.starts[sequence] + first + std::min(key, present - 1), side, head);
    const auto at = [&](Int key, Int d) { return key < present ? load(rows[key] + d, a.head_size - d) : Vec{}; };
    side == kKeys ? copy_keys(at, size, to) : copy_values(at, size, to);
  }

 private:
  VLM_INLINE static void copy_keys(auto at, Int size, T* page) {
    for (Int key = 0; key < kPageKeys; key += kLanes) {
      for (Int d = 0; d < size; d += kTerms<T> * kLanes) {
        Bits square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = kTerms<T> == 2 ? join_rounded(at(key + i, d), at(key + i, d + kLanes)) : Bits(at(key + i, d));
        transpose(square);
        VLM_UNROLL for (int i = 0; i < kLanes; ++i)
            write(page + place<T>(kKeys, size, key, d + i * kTerms<T>), square[i]);
      }
    }
  }

  VLM_INLINE static void copy_values(auto at, Int size, T* page) {
    for (Int key = 0; key < kPageKeys; key += kTerms<T>) {
      for (Int d = 0; d < size; d += kLanes) {
        T* to = page + place<T>(kValues, size, key, d);
        if constexpr (kTerms<T> == 2) {
          const Words both = Words(join_rounded(at(key, d), at(key + 1, d)));
          write(to, shuffle<[](int lane) { return lane / 2 + lane % 2 * kLanes; }>(both, both));
        } else {
          write(to, at(key, d));
        }
      }
    }
  }
};

// The pages of a FusedContext, copied beforehand: keys, then values. `length` is a whole number of pairs of pages.
template <class T>
struct CopiedContext {
  using Element = T;

  T* data;
  Int length, page_elements;

  T* page(Side side, Int position) const { return data + (side * length + position) / kPageKeys * page_elements; }

  float factor(Side) const { return 1; }

  Int source_bytes() const { return 2 * page_elements * sizeof(T); }

  const void** sources(Side side, Range positions, const void** list) const {
    for (Int first = positions.first; first < positions.end; first += 2 * kPageKeys) *list++ = page(side, first);
    return list;
  }

  void pages(Side side, Range positions, T*, const T** list) const {
    for (Int first = positions.first; first < positions.end; first += kPageKeys) *list++ = page(side, first);
  }
};

inline float cache_scale(const PagedAttention& op, Side side, Int head) {
  return op.cache.scales[side * op.attention.kv_heads + head];
}

// The first block that any of a sequence's new tokens sees. Those before it may have been given back.
inline Int first_block(const PagedAttention& op, Int sequence) {
  const Int before = op.context_lengths[sequence] - token_count(op.attention, sequence);
  return op.window ? std::max<Int>(0, before - op.window + 1) / op.cache.block_size : 0;
}

// The page that holds a slot.
template <class T>
T* cache_page(const PagedAttention& op, Side side, Int head, Int slot) {
  const Int page = head * ceil_div(op.cache.slots, kPageKeys) + slot / kPageKeys;
  return static_cast<T*>(side == kKeys ? op.cache.keys : op.cache.values) + page * page_size(op.attention);
}

template <class T>
struct PagedContext {
  using Element = std::conditional_t<kIsFp8<T>, BFloat16, T>;

  const PagedAttention& op;
  Int sequence, head;
  Int first_held = first_block(op, sequence) * op.cache.block_size;

  float factor(Side side) const { return kIsFp8<T> ? cache_scale(op, side, head) : 1; }

  Int source_bytes() const { return page_size(op.attention) * sizeof(T); }

  // Even pages come first: neighbours may share a page of memory, in which the hardware follows only one stream.
  const void** sources(Side side, Range positions, const void** list) const {
    for (const Int start : {positions.first, positions.first + kPageKeys})
      for (Int first = start; first < std::min(positions.end, length()); first += 2 * kPageKeys)
        *list++ = cache_page<T>(op, side, head, slot(std::max(first, first_held)));
    return list;
  }

  void pages(Side side, Range positions, Element* spare, const Element** list) const {
    const Int size = padded_size(op.attention), elements = page_size(op.attention);
    for (Int first = positions.first; first < positions.end; first += kPageKeys, spare += elements) {
      const Int present = std::clamp<Int>(length() - first, 0, kPageKeys);
      // At the end of the spare page, so that FP8 can be widened in place.
      T* gathered = reinterpret_cast<T*>(spare + elements) - elements;
      const bool in_place = present && first >= first_held && op.cache.block_size % kPageKeys == 0;
      const T* page = in_place ? cache_page<T>(op, side, head, slot(first)) : gather(side, first, present, gathered);
      const bool has_garbage = in_place && side == kValues && present < kPageKeys;
      if constexpr (kIsFp8<T>) {
        for (Int i = 0; i < elements; i += kPair) write(spare + i, fp8_to_bfloat16<true>(page + i));
        *list++ = spare;
      } else {
        if (has_garbage) std::memcpy(spare, page, elements * sizeof(T));
        *list++ = has_garbage ? spare : page;
      }
      if (has_garbage) clear_values(spare, size, present);
    }
  }

 private:
  Int length() const { return op.context_lengths[sequence]; }

  Int slot(uint32_t position) const {
    const uint32_t block_size = op.cache.block_size;
    return Int(op.block_tables[sequence * op.table_stride + position / block_size]) * block_size +
           position % block_size;
  }

  // Only where blocks are not whole pages, and for pages outside them.
  const T* gather(Side side, Int first, Int present, T* to) const {
    const Int size = padded_size(op.attention);
    std::fill_n(to, kPageKeys * size, T{});
    for (Int key = std::max<Int>(0, first_held - first); key < present; ++key) {
      const Int from = slot(first + key);
      const T* page = cache_page<T>(op, side, head, from);
      for (Int d = 0; d < op.attention.head_size; ++d)
        to[place<T>(side, size, key, d)] = page[place<T>(side, size, from % kPageKeys, d)];
    }
    return to;
  }

  // A weight of zero would not hide a NaN.
  static void clear_values(Element* page, Int size, Int present) {
    const Int whole = round_up(present, kTerms<Element>);
    if (whole > present) {
      Element* row = page + (present - 1) * size;
      for (Int i = 0; i < 2 * size; i += kPair) write(row + i, read<Bits>(row + i) & 0xFFFF);
    }
    std::fill(page + whole * size, page + kPageKeys * size, Element{});
  }
};

}  // namespace vlm
