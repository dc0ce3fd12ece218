// NVIDIA's matrix instructions, from sm_80 on: EP_HAS_MMA is defined where they exist. Like
// platform.h, this has another implementation for the tests.
//
// A team multiplies a [16 rows, depth] by b [depth, 8 pairs] into c. With quad = lane / 4 and
// place = lane % 4, a lane's words are
//   a[i]  of row quad + 8 * (i % 2): the place-th word of the row's (i / 2)-th 16 bytes
//   b[i]  of pair quad: the place-th word of its i-th 16 bytes
//   c[i]  of row quad + 8 * (i / 2) and pair 2 * place + i % 2
#pragma once

#include "common/platform.h"

#ifndef EP_PLATFORM_OVERRIDE

namespace ep {

template <class Args>
void require_mma(void (*kernel)(Args)) {
  if (ptx_version(kernel) >= 80) return;
  throw std::runtime_error(
      "the extension was not built for this GPU's matrix cores; reinstall it with this GPU's "
      "compute capability in TORCH_CUDA_ARCH_LIST");
}

#if !defined(__HIP__) && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800)
#define EP_HAS_MMA

EP_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Each lane points at 16 bytes of shared memory, and gets as words[i] the place-th word of those
// of lane 8 * i + quad.
EP_DEVICE void load_fragments(uint32_t (&words)[4], const void* piece) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(piece))
               : "memory");
}

// c = start + a b, of signed bytes.
template <int Depth>
EP_DEVICE void mma_int8(int (&c)[4], const uint32_t* a, const uint32_t* b, int start) {
  if constexpr (Depth == 32) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(start));
  }
}

// c += a b at depth 4. The 13 lowest bits of a and b are ignored.
EP_DEVICE void mma_tf32(float (&c)[4], const float* a, float b) {
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(float_to_bits(a[0])), "r"(float_to_bits(a[1])), "r"(float_to_bits(b)));
}

// c += a b at depth 16.
EP_DEVICE void mma_bf16(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
EP_DEVICE void mma_f16(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// This needs sm_90.
EP_DEVICE uint32_t times_bf16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

EP_DEVICE uint32_t times_f16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}
EP_DEVICE uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}
EP_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}
// One half of a word in both. Written so, it costs the product that reads it nothing.
template <int Half>
EP_DEVICE uint32_t twice(uint32_t word) {
  uint32_t both;
  asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h%2, h%2}; }"
      : "=r"(both)
      : "r"(word), "n"(Half));
  return both;
}

// Each digit of `places` names one of the eight bytes, or with 8 added a byte full of its sign.
EP_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t places) {
  return select_bytes(low, high, places);
}

EP_DEVICE uint32_t team_ballot(bool vote) { return __ballot_sync(~0u, vote); }
EP_DEVICE bool any_in_team(bool vote) { return __any_sync(~0u, vote); }

// From global to shared memory. A thread's copies are done when it has called finish_copies().
// They have no cache hint, for which nvcc 13.0 can emit an illegal instruction.
EP_DEVICE void start_copy(Bytes16* target, const Bytes16* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(target)), "l"(source)
               : "memory");
}
// Through L1, for what other teams read too.
template <class T>
EP_DEVICE void start_cached_copy(T* target, const T* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :
               : "r"(shared_address(target)), "l"(source), "n"(sizeof(T))
               : "memory");
}
EP_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Or, a thread ends batches of copies, and waits until no more than `Pending` of them are left.
EP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
EP_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

// Into L2, in the background. The second needs sm_90.
EP_DEVICE void prefetch_word(const void* word) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(word));
}
EP_DEVICE void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(source), "r"(bytes));
}

// A block barrier that different teams may reach at different places in the code.
EP_DEVICE void barrier_across_branches() { asm volatile("barrier.sync 1;" ::: "memory"); }

#endif

}  // namespace ep

#endif  // EP_PLATFORM_OVERRIDE
