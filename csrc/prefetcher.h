// Reading memory ahead of the arithmetic that needs it.
#pragma once

#include "vec.h"

namespace vlm {

// Asks for `count` pieces of memory a little at a time; piece(i) is where one starts. It takes turns among several
// pieces, since a core reads several streams faster than one.
template <class Piece>
class Prefetcher {
 public:
  static constexpr Int kStreams = 8;

  Prefetcher(Piece piece, Int count, Int piece_bytes) : piece(piece), count(count), piece_bytes(piece_bytes) {}

  // Spreads what is left over this much work, in any unit.
  void spread(Int work) { pace = ceil_div((count - first) * piece_bytes, std::max<Int>(1, work)); }

  VLM_INLINE void after(Int work) { fetch(work * pace); }

  VLM_INLINE void fetch(Int bytes) {
    for (due += bytes; first < count && due > 0;) {
      const Int streams = std::min(kStreams, count - first);
      _Pragma("GCC unroll 1") for (Int i = 0; i < streams; ++i) prefetch<kL2>(piece(first + i), offset);
      due -= streams * kCacheLine;
      if ((offset += kCacheLine) >= piece_bytes) offset = 0, first += streams;
    }
  }

 private:
  Piece piece;
  Int count, piece_bytes, first = 0, offset = 0, due = 0, pace = 0;
};

}  // namespace vlm
