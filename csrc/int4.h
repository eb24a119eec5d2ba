// The layout of 4-bit weights. A step of a panel is one vector, with four adjacent columns in the bytes of each lane:
// the low halves belong to the first vector of outputs, and the high halves to the second. A weight is its code's
// level, less its group's zero point, times its group's scale. Levels lie within ±63, so that difference is a byte.
#pragma once

#include "panels.h"
#include "team.h"

namespace vlm {

class Int4Panels {
 public:
  explicit Int4Panels(const Matrix& matrix)
      : book(matrix.codebook),
        steps(round_up(ceil_div(book.columns, 4), kAmxSteps)),
        group_steps(book.group_size / 4),
        groups(ceil_div(book.columns, book.group_size)),
        data(static_cast<Int8x4*>(matrix.data)) {}

  VLM_INLINE Int8x4* codes(Int panel, Int step = 0) const { return data + (panel * steps + step) * kLanes; }
  VLM_INLINE Range steps_of(Int group) const {
    return {group * group_steps, std::min(steps, (group + 1) * group_steps)};
  }
  VLM_INLINE Int index(Int panel, Int group) const { return (panel * groups + group) * kPanelWidth; }

  VLM_INLINE void load_scales(Int panel, Int group, Vec* pair) const {
    const auto fetch = [&]<class T>(T) __attribute__((always_inline)) {
      load_ahead(static_cast<const T*>(book.scales) + index(panel, group), pair);
    };
    switch (book.scale_format) {
      case Format::bfloat16: return fetch(BFloat16{});
      case Format::float16: return fetch(Float16{});
      case Format::fp8: return fetch(Fp8{});
      default: return fetch(float{});
    }
  }

  // In each byte of their lanes.
  VLM_INLINE void load_zeros(Int panel, Int group, Bytes* pair) const {
    Vec zeros[2] = {};
    if (book.zeros) load_ahead(static_cast<const Fp8*>(book.zeros) + index(panel, group), zeros);
    for (int v = 0; v < 2; ++v) pair[v] = Bytes((Bits(__builtin_convertvector(zeros[v], Ints)) & 0xFF) * 0x01010101u);
  }

  Bytes table(int offset) const {
    int8_t levels[sizeof(Bytes)];
    for (unsigned i = 0; i < sizeof levels; i += 16) std::memcpy(levels + i, book.levels, 16);
    return read<Bytes>(levels) + int8_t(offset);
  }

  const Codebook book;
  const Int steps, group_steps, groups;

 private:
  template <class T>
  VLM_INLINE static void load_ahead(const T* from, Vec* pair) {
    prefetch(from, 4 * kCacheLine);
    if constexpr (kIsFp8<T>) {
      ThroughFloat16::load(from, pair), ThroughFloat16::restore(pair);
    } else {
      load_pair(from, pair);
    }
  }

  Int8x4* const data;
};

// One step's levels, for both vectors of outputs.
VLM_INLINE void load_levels(const Int8x4* step, Bytes table, Bytes* pair) {
  const Bits both = read<Bits>(step);
  pair[0] = look_up(table, Bytes(both & 0x0F0F0F0F)), pair[1] = look_up(table, Bytes(both >> 4 & 0x0F0F0F0F));
}

void pack_int4(const Pack& op, Int panel);
void unpack_int4(const Matrix& matrix, Int row, float* out);

// Some panels of a product. Every thread calls it.
void multiply_int4(const Linear& op, Worker& worker, Range panels);
Int int4_workspace(const Linear& op);

}  // namespace vlm
