// Dot-product instructions, which take several input features in each lane, and the types that hold those.
#pragma once

#include "vec.h"

namespace vlm {

enum class Int8x4 : uint32_t {};
enum class SignedInt8x4 : uint32_t {};  // for AMX, whose weights need no offset
enum class BFloat16x2 : uint32_t {};

using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using Register = long long __attribute__((vector_size(4 * kLanes)));

#ifdef VLM_BFLOAT16_DOT
constexpr bool kBFloat16Dot = true;
#else
constexpr bool kBFloat16Dot = false;
#endif

// x86 multiplies signed bytes by unsigned ones, so there a weight is stored with this added.
#ifdef __aarch64__
constexpr int kWeightOffset = 0;
#else
constexpr int kWeightOffset = 128;
#endif

// Without VNNI, two neighbouring products are added in 16 bits. They fit if their inputs' sum is at most 128.
#if defined(VLM_X86) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kPairsSaturate = true;
#else
constexpr bool kPairsSaturate = false;
#endif

VLM_INLINE Bytes splat(Int8x4 x) { return Bytes(uint32_t(x) + Bits{}); }
VLM_INLINE Bits splat(BFloat16x2 x) { return uint32_t(x) + Bits{}; }

VLM_INLINE void load_pair(const Int8x4* from, Bytes* pair) {
  pair[0] = read<Bytes>(from), pair[1] = read<Bytes>(from + kLanes);
}
VLM_INLINE void load_pair(const BFloat16x2* from, Bits* pair) {
  pair[0] = read<Bits>(from), pair[1] = read<Bits>(from + kLanes);
}

// Each byte picks one of sixteen, which `table` repeats to its end.
VLM_INLINE Bytes look_up(Bytes table, Bytes indices) {
#ifdef VLM_X86
  return Bytes(VLM_X86(shuffle_epi8)(Register(table), Register(indices)));
#elif defined(__aarch64__)
  return vqtbl1q_s8(table, uint8x16_t(indices));
#else
  int8_t from[sizeof table], picked[sizeof table];
  write(from, table), write(picked, indices);
  for (int8_t& byte : picked) byte = from[byte];
  return read<Bytes>(picked);
#endif
}

// The low byte of each lane.
VLM_INLINE void store_bytes(void* to, Bits lanes) {
#ifdef __AVX512F__
  write(to, _mm512_cvtepi32_epi8(Register(lanes)));
#else
  const Bytes bytes = shuffle<[](int byte) { return byte % kLanes * 4; }>(Bytes(lanes), Bytes(lanes));
  std::memcpy(to, &bytes, kLanes);
#endif
}

// The two vectors as bfloat16, a lane of each in every lane.
VLM_INLINE Bits interleave_rounded(Vec first, Vec second) { return to_bfloat16(first) | to_bfloat16(second) << 16; }

// The two vectors as bfloat16, one after the other. Subnormals may become zero, as dot products take them for.
VLM_INLINE Bits join_rounded(Vec first, Vec second) {
#ifdef __AVX512BF16__
  return Bits(_mm512_cvtne2ps_pbh(second, first));
#else
  return Bits(shuffle<[](int lane) { return 2 * lane; }>(Words(to_bfloat16(first)), Words(to_bfloat16(second))));
#endif
}

// Adds the products of a lane's four features to it, exactly.
VLM_INLINE Ints fma(Bytes x, Bytes weights, Ints sums) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(Register(sums), Register(weights), Register(x)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(Register(sums), Register(weights), Register(x)));
#elif defined(VLM_X86)
  const Register pairs = VLM_X86(maddubs_epi16)(Register(weights), Register(x));
  return sums + Ints(VLM_X86(madd_epi16)(pairs, Register(Shorts{} + 1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, weights, x);
#elif defined(__aarch64__)
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(weights), vget_low_s8(x)), vmull_high_s8(weights, x)));
#else
  const auto add_products = [](Shorts a, Words b) {
#if defined(__SSE2__) && VLM_LANES == 4
    return Ints(_mm_madd_epi16(Register(a), Register(b)));
#else
    return (Ints(Bits(a) << 16) >> 16) * (Ints(b) & 0xFFFF) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
  };
  return sums + add_products(Shorts(Words(x) << 8) >> 8, Words(weights) & 0xFF) +
         add_products(Shorts(x) >> 8, Words(weights) >> 8);
#endif
}

// The same for two of bfloat16. The instruction differs from its emulation only in taking subnormals for zero.
VLM_INLINE Vec fma(Bits x, Bits weights, Vec sums) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sums, __m512bh(x), __m512bh(weights));
#else
  return fma(Vec(x << 16), Vec(weights << 16), fma(Vec(x & 0xFFFF0000), Vec(weights & 0xFFFF0000), sums));
#endif
}

}  // namespace vlm
