// csrc/common/mma_instructions.h for a CPU, with the fragment layouts of NVIDIA's PTX manual. Part
// of simt.h.
#pragma once

#define EP_HAS_MMA

namespace ep {

template <class Args>
void require_mma(void (*)(Args)) {}

// Calls `use(all, quad, place)`, where all[lane] is that lane's `mine`.
template <class T, class Use>
void with_all_lanes(const T* mine, Use use) {
  const uint64_t* all = simt::team_exchange(reinterpret_cast<uint64_t>(mine));
  use(reinterpret_cast<const T* const*>(all), threadIdx.x % kTeam / 4, threadIdx.x % 4);
  team_barrier();
}

inline void load_fragments(uint32_t (&words)[4], const void* piece) {
  if (reinterpret_cast<uintptr_t>(piece) % 16) trap();
  with_all_lanes(static_cast<const uint32_t*>(piece), [&](auto all, int quad, int place) {
    for (int i = 0; i < 4; ++i) words[i] = all[8 * i + quad][place];
  });
}

// Calls `add(c's index, a word of a, a word of b)` for every term of this lane's results.
template <int Pieces, class T, class Add>
void for_each_term(const T* a, const T* b, Add add) {
  const T* mine[] = {a, b};
  with_all_lanes(mine, [&](auto all, int quad, int place) {
    for (int i = 0; i < 4; ++i) {
      for (int word = 0; word < 4 * Pieces; ++word) {
        const int pair = 2 * place + i % 2, piece = word / 4;
        add(i, all[quad * 4 + word % 4][0][2 * piece + i / 2], all[pair * 4 + word % 4][1][piece]);
      }
    }
  });
}

template <int Depth>
void mma_int8(int (&c)[4], const uint32_t* a, const uint32_t* b, int start) {
  for (int& sum : c) sum = start;
  for_each_term<Depth / 16>(a, b, [&](int i, uint32_t x, uint32_t y) { c[i] = dot4(x, y, c[i]); });
}

inline void mma_tf32(float (&c)[4], const float* a, float b) {
  const auto cut = [](float value) { return bits_to_float(float_to_bits(value) & ~0x1FFF); };
  for_each_term<1>(a, &b, [&](int i, float x, float y) { c[i] += cut(x) * cut(y); });
}

inline float bf16_of(uint32_t word, int half) { return bits_to_float(word >> 16 * half << 16); }

inline void mma_bf16(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  for_each_term<2>(a, b, [&](int i, uint32_t x, uint32_t y) {
    c[i] += bf16_of(x, 0) * bf16_of(y, 0) + bf16_of(x, 1) * bf16_of(y, 1);
  });
}

inline float f16_of(uint32_t word, int half) { return half_to_float(word >> 16 * half); }

inline void mma_f16(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  for_each_term<2>(a, b, [&](int i, uint32_t x, uint32_t y) {
    c[i] += f16_of(x, 0) * f16_of(y, 0) + f16_of(x, 1) * f16_of(y, 1);
  });
}

// These are only for results that FP32 holds exactly, as they would else be rounded twice.
inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) {
    const uint32_t bits = float_to_bits(bf16_of(a, i) * bf16_of(b, i) + bf16_of(c, i));
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return half(1) << 16 | half(0);
}
inline uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int i) -> uint32_t {
    return float_to_half(f16_of(a, i) * f16_of(b, i) + f16_of(c, i));
  };
  return half(1) << 16 | half(0);
}
inline uint32_t times_bf16x2(uint32_t a, uint32_t b) { return fma_bf16x2(a, b, 0x80008000); }
inline uint32_t times_f16x2(uint32_t a, uint32_t b) { return fma_f16x2(a, b, 0x80008000); }

template <int Half>
uint32_t twice(uint32_t word) {
  return (word >> 16 * Half & 0xFFFF) * 0x00010001;
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t place = places >> 4 * i, byte = (place & 4 ? high : low) >> place % 4 * 8 & 0xFF;
    bytes |= (place & 8 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  return bytes;
}

inline uint32_t team_ballot(bool vote) { return team_sum(uint32_t{vote} << threadIdx.x % kTeam); }
inline bool any_in_team(bool vote) { return team_max(vote); }

// The earliest that a copy can land, so that a missing barrier before it shows.
inline void start_copy(Bytes16* target, const Bytes16* source) { *target = *source; }
template <class T>
void start_cached_copy(T* target, const T* source) {
  *target = *source;
}
inline void finish_copies() {}
inline void prefetch_word(const void*) {}
inline void prefetch_bytes(const void*, int) {}
inline void commit_copies() {}
template <int Pending>
void wait_for_copies() {}
inline void barrier_across_branches() { block_barrier(); }

}  // namespace ep
