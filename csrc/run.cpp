// The entry points.
#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "ops.h"
#include "panels.h"
#include "tile.h"

namespace vlm {
namespace {

thread_local Buffer team_workspace;  // of the thread that calls vlm_run

void visit(const Kind* op, auto body) {
  switch (*op) {
    case Kind::pack: return body(*reinterpret_cast<const Pack*>(op));
    case Kind::lookup: return body(*reinterpret_cast<const Lookup*>(op));
    case Kind::linear: return body(*reinterpret_cast<const Linear*>(op));
    case Kind::experts: return body(*reinterpret_cast<const Experts*>(op));
    case Kind::elementwise: return body(*reinterpret_cast<const Elementwise*>(op));
    case Kind::norm: return body(*reinterpret_cast<const Norm*>(op));
    case Kind::norm_heads: return body(*reinterpret_cast<const NormHeads*>(op));
    case Kind::packed_attention: return body(*reinterpret_cast<const PackedAttention*>(op));
    case Kind::paged_attention: return body(*reinterpret_cast<const PagedAttention*>(op));
    case Kind::delta_rule: return body(*reinterpret_cast<const DeltaRule*>(op));
    case Kind::sample: return body(*reinterpret_cast<const Sample*>(op));
  }
}

#ifdef VLM_AMX
// Multiplies small integers, which every order of addition sums exactly, on tiles and on vectors.
template <class Input>
bool tiles_agree_with_vectors() {
  Input x[2 * kAmxRows][kAmxSteps], weights[kAmxSteps][kPanelWidth];
  uint32_t random = 1;
  const auto next = [&] {
    random = random * 1664525 + 1013904223;
    return Input(kInteger<Input> ? random : interleave_rounded(splat(random >> 26), splat(int32_t(random) >> 27))[0]);
  };
  for (auto& row : x) std::generate(std::begin(row), std::end(row), next);
  for (auto& row : weights) std::generate(std::begin(row), std::end(row), next);

  float sums[2 * kAmxRows][kPanelWidth];
  AmxSums<Input, 2> tiles;
  tiles.zero();
  tiles.template add<kL1, kL1>({x, sizeof x / 2, sizeof *x}, {weights, kCacheLine, sizeof *weights});
  tiles.store(*sums, kPanelWidth);
  for (Int row = 0; row < 2 * kAmxRows; ++row) {
    Tile<1, 2, typename Product<Input>::Sum> tile{};
    for (Int k = 0; k < kAmxSteps; ++k) {
      typename Product<Input>::Operand pair[2];
      load_pair(weights[k], pair);
      tile.add(x[row] + k, 0, pair);
    }
    if (std::memcmp(tile.sums, sums[row], sizeof tile.sums)) return false;
  }
  return true;
}
#endif

}  // namespace

Int vlm_start() {
#ifdef VLM_AMX_HARDWARE
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData)) return false;
#endif
#ifdef VLM_AMX
  const AmxScope tiles;
  return tiles_agree_with_vectors<Int8x4>() && tiles_agree_with_vectors<BFloat16x2>();
#else
  return true;
#endif
}

const char* vlm_run(const Kind* const* ops, Int count, Parallel parallel, Int threads) {
  if (!parallel) threads = 1;
  const char* error = nullptr;
  Int floats = 0;
  for (Int i = 0; i < count; ++i) {
    visit(ops[i], [&](const auto& op) {
      error = check(op);
      if (!error) floats = std::max(floats, workspace(op, threads));
    });
    if (error) return error;
  }

  Team team{threads, team_workspace.reserve(floats)};
  auto work = [&] {
    const AmxScope tiles;
    Worker worker(team);
    for (Int i = 0; i < count; ++i) visit(ops[i], [&](const auto& op) { run(op, worker); });
  };
  if (team.size == 1) {
    work();
  } else {
    parallel([](void* body) { (*static_cast<decltype(work)*>(body))(); }, &work, team.size, 0);
  }
  return nullptr;
}

void vlm_release_workspace(Int bytes) { team_workspace.release_above(bytes); }

Int vlm_lanes() { return kLanes; }

Int vlm_cpu_features() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. Nor can they about those below.
  unsigned eax = 0, edx = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = __builtin_cpu_supports("avx512vnni"), amd = __builtin_cpu_is("amd");
  const bool avx_vnni = eax >> 4 & 1, avx512_bf16 = eax >> 5 & 1, amx = edx >> 22 & edx >> 24 & edx >> 25 & 1;
  return avx2 | avx512 << 1 | avx_vnni << 2 | avx512_vnni << 3 | avx512_bf16 << 4 | amd << 5 | amx << 6;
#elif defined(__aarch64__) && defined(__linux__)
  return bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) << 7;
#else
  return 0;
#endif
}

Int vlm_multiply_adds(Int rounds, Format weights) {
  Int count = 0;
  with_weights(weights, [&]<class W>(W) {
    using Operand = typename Product<W>::Operand;
    if constexpr (kAmx && kDotProduct<W>) {
      using Input = typename Product<W>::Input;
      const AmxScope tiles;
      Bits operands[kAmxRows];
      for (Int i = 0; i < kAmxRows; ++i) operands[i] = 0x3F003F00 + (lane_numbers() + uint32_t(i)) * 0x80078003;
      AmxSums<Input, 2>::template add<kL1, kL1>({operands, 0, kCacheLine}, {operands, 0, kCacheLine});
      for (Int i = 0; i < rounds; ++i) {
        multiply_tiles<Input, 0, 4, 6>(), multiply_tiles<Input, 1, 4, 7>();
        multiply_tiles<Input, 2, 5, 6>(), multiply_tiles<Input, 3, 5, 7>();
      }
      count = rounds * 4 * kAmxRows * kAmxSteps * kLanes * Product<W>::kFeatures;
      return;
    }
    volatile float opaque = 0.5f;
    Tile<kTileRows, kTileVectors, typename Product<W>::Sum> tile;
    tile.each([&]<class Sum>(Sum& sum, int, int) { sum = Sum(splat(opaque)); });
    const Operand factor = Operand(splat(opaque));
    // An integer product would be computed only once, unless the sum were a factor.
    for (Int i = 0; i < rounds; ++i) {
      tile.each([&](auto& sum, int, int) { sum = fma(kInteger<W> ? Operand(sum) : factor, factor, sum); });
    }
    tile.each([&](auto total, int, int) { opaque = sum(Vec(total)); });
    count = rounds * kTileRows * kTileVectors * kLanes * Product<W>::kFeatures;
  });
  return count;
}

float vlm_read(const float* data, Int count) {
  constexpr int kStreams = kOneStream ? 1 : 4;
  const Int length = count / kStreams / kPair * kPair;
  Tile<kStreams, 2> tile{};
  for (Int i = 0; i < length; i += kPair) {
    tile.each([&](Vec& total, int stream, int v) {
      if (!kOneStream && v * sizeof(Vec) % kCacheLine == 0)
        prefetch(data + stream * length + i + v * kLanes, kNearBytes);
      total += load(data + stream * length + i + v * kLanes);
    });
  }
  float result = 0;
  tile.each([&](Vec total, int, int) { result += sum(total); });
  return result;
}

}  // namespace vlm
