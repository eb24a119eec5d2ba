// Dot-product instructions, which take two adjacent input features in each lane, and the x2 types that hold those two.
// With vec.h and fp8.h, this is all that depends on the instruction set.
#pragma once

#include "vec.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace vlm {

enum class Int8x2 : uint16_t {};
enum class Int16x2 : uint32_t {};
enum class BFloat16x2 : uint32_t {};

using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Register = long long __attribute__((vector_size(4 * kLanes)));

// Rounds to the nearest even integer, into the low half of each lane. NaN becomes zero.
VLM_INLINE Bits to_int16(Vec x) { return Bits(x + 0x1.8p23f) & Bits(x == x) & 0xFFFF; }
VLM_INLINE Bits to_int8(Vec x) { return to_int16(max(splat(-127), min(splat(127), x))) & 0xFF; }

VLM_INLINE void store(Int8x2* to, Vec first, Vec second) {
  write(to, __builtin_convertvector(to_int8(first) | to_int8(second) << 8, Halves));
}

VLM_INLINE void store(BFloat16x2* to, Vec first, Vec second) {
  write(to, to_bfloat16(first) | to_bfloat16(second) << 16);
}

VLM_INLINE float element(Int8x2 both, Int which) { return int8_t(uint16_t(both) >> 8 * which); }
VLM_INLINE float element(BFloat16x2 both, Int which) {
  const uint32_t bits = uint32_t(both) >> 16 * which << 16;
  return read<float>(&bits);
}

VLM_INLINE Shorts splat(Int16x2 x) { return Shorts(uint32_t(x) + Bits{}); }
VLM_INLINE Bits splat(BFloat16x2 x) { return uint32_t(x) + Bits{}; }
VLM_INLINE Bits load(const BFloat16x2* from) { return read<Bits>(from); }

VLM_INLINE Shorts load(const Int8x2* from) {
#if defined(VLM_X86)
  return Shorts(VLM_X86(cvtepi8_epi16)(read<HalfRegister>(from)));
#elif defined(__aarch64__)
  return vmovl_s8(vtbl1_s8(read<int8x8_t>(from), int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));  // firsts, then seconds
#else
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

VLM_INLINE void load_pair(const Int8x2* from, Shorts* pair) { pair[0] = load(from), pair[1] = load(from + kLanes); }
VLM_INLINE void load_pair(const BFloat16x2* from, Bits* pair) {
  pair[0] = load(from), pair[1] = load(from + kLanes);
}

// Adds the products of both features to each lane, exactly.
VLM_INLINE Ints fma(Shorts x, Shorts weights, Ints sums) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(Register(sums), Register(x), Register(weights)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(Register(sums), Register(x), Register(weights)));
#elif defined(VLM_X86)
  return sums + Ints(VLM_X86(madd_epi16)(Register(x), Register(weights)));
#elif defined(__SSE2__) && VLM_LANES == 4
  return sums + Ints(_mm_madd_epi16(Register(x), Register(weights)));
#elif defined(__aarch64__)
  return vmlal_high_laneq_s16(vmlal_laneq_s16(sums, vget_low_s16(weights), x, 0), weights, x, 1);
#else
  const auto first = [](Shorts both) { return Ints(Bits(both) << 16) >> 16; };
  return sums + first(x) * first(weights) + (Ints(x) >> 16) * (Ints(weights) >> 16);
#endif
}

// The same for bfloat16. The instruction differs from its emulation only in taking subnormals for zero.
VLM_INLINE Vec fma(Bits x, Bits weights, Vec sums) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sums, __m512bh(x), __m512bh(weights));
#else
  return fma(Vec(x << 16), Vec(weights << 16), fma(Vec(x & 0xFFFF0000), Vec(weights & 0xFFFF0000), sums));
#endif
}

}  // namespace vlm
