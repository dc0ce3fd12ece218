// Hopper's instructions: barriers in shared memory, asynchronous copies, and wgmma.
//
// A group is four warps. It multiplies a [64 rows, 32 bytes] by b [N pairs, 32 bytes] into sums.
// With quad = lane / 4 and place = lane % 4, a lane's sums[i] is of row
// 16 * warp + quad + 8 * (i / 2 % 2) and of pair 8 * (i / 4) + 2 * place + i % 2.
#pragma once

#include <cuda.h>

#include "common/mma_instructions.h"

namespace ep {

constexpr int kGroup = 128;     // threads
constexpr int kGroupRows = 64;  // of one instruction
constexpr int kLine = 128;      // bytes of a swizzled row

using Shared = uint32_t;  // an address in shared memory

// The first of the two rows of a lane's sums.
EP_DEVICE int own_row() { return threadIdx.x % kGroup / kWave * 16 + threadIdx.x % kWave / 4; }

// Where the 16 bytes at `piece` of a line lie, so that eight lines cover all banks.
EP_DEVICE int swizzled(int line, int piece) { return line * kLine + (piece ^ line % 8) * 16; }

EP_DEVICE void init_barrier(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals));
}
EP_DEVICE void arrive(Shared barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}
EP_DEVICE void arrive_expecting(Shared barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(barrier), "r"(bytes)
               : "memory");
}
// Arrives once this thread's earlier copy_bytes() have landed.
EP_DEVICE void arrive_after_copies(Shared barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
}
EP_DEVICE void wait_for_phase(Shared barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}
template <int Name, int Threads>
EP_DEVICE void named_barrier() {
  asm volatile("bar.sync %0, %1;" : : "n"(Name), "n"(Threads) : "memory");
}
// Orders ordinary writes to shared memory before the accesses of wgmma and of copy_box().
EP_DEVICE void fence_for_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// After a barrier, this publishes the writes of all who took part.
EP_DEVICE void add_after_writes(int32_t* count, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" : : "l"(count), "r"(amount) : "memory");
}
EP_DEVICE void wait_for_count(const int32_t* count, int wanted) {
  for (int seen;; backoff()) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
    if (seen >= wanted) return;
  }
}

// True in one lane of the warp, which the compiler then knows to be alone.
EP_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Keeps the compiler from working out, before a loop and in scarce registers, what follows from it.
EP_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// From global memory, in the background.
template <int Bytes>
EP_DEVICE void copy_bytes(Shared target, const void* source, bool wanted) {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
        :
        : "r"(target), "l"(source), "r"(int{wanted}));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3; }"
        :
        : "r"(target), "l"(source), "r"(int{wanted}), "n"(Bytes));
  }
}

EP_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(again));
  return read_once ? once : again;
}
EP_DEVICE void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(map) : "memory");
}
EP_DEVICE void copy_box(Shared target, const CUtensorMap* map, int byte, int row, int expert,
                        Shared barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(target), "l"(map), "r"(byte), "r"(row), "r"(expert), "r"(barrier), "l"(policy)
      : "memory");
}

// Both ends and the size are multiples of 16 bytes.
EP_DEVICE void copy_run(Shared target, const void* source, int bytes, Shared barrier,
                        uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;"
      :
      : "r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Lane 8 * i + j points at 16 bytes, which get column j of the 8 x 8 matrix in words[i].
EP_DEVICE void store_transposed(Shared piece, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(piece), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The same, but they get row j.
EP_DEVICE void store_straight(Shared piece, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(piece), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// A NaN passes these two.
EP_DEVICE float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
EP_DEVICE float at_most_in_size(float value, float limit) {
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

EP_DEVICE float sigmoid(float value) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.442695041f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return inverse;
}

EP_DEVICE uint32_t to_f16x2(float low, float high) {
  uint32_t both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
EP_DEVICE uint32_t to_bf16x2(float low, float high) {
  uint32_t both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

template <int Count>
EP_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Count));
}
template <int Count>
EP_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Count));
}

// Names swizzled lines to wgmma, from a multiple of 1,024 bytes. Adding 2 moves on by 32 bytes.
EP_DEVICE uint64_t describe_lines(Shared lines) {
  return uint64_t{1} << 62 | uint64_t{8 * kLine / 16} << 32 | 1 << 16 | lines / 16;
}

EP_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
EP_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
EP_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

constexpr int kMaxPairs = 128;
using Sums = float[kMaxPairs / 2];

// The compiler does not know that wgmma runs on, and would move accesses across the waits.
template <int N>
EP_DEVICE void pin(Sums& sums) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[i]) : : "memory");
}

EP_DEVICE void pin(uint32_t (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : : "memory");
}

// An instruction is handed all the sums, and names those of its N pairs.
#define EP_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EP_SUMS_32 EP_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EP_SUMS_48 EP_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define EP_SUMS_64 EP_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define EP_SUMS_80 EP_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define EP_SUMS_96 EP_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define EP_SUMS_112 EP_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define EP_SUMS_128 EP_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define EP_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define EP_16(i) EP_4(i), EP_4(i + 4), EP_4(i + 8), EP_4(i + 12)
#define EP_WGMMA_IF(n, before, types, rest, ...)                                                 \
  if constexpr (N == n) {                                                                        \
    asm volatile(before "wgmma.mma_async.sync.aligned.m64n" #n types " {" EP_SUMS_##n "}, " rest \
                 : EP_16(0), EP_16(16), EP_16(32), EP_16(48)                                     \
                 : __VA_ARGS__);                                                                 \
  }
#define EP_WGMMA(...)           \
  EP_WGMMA_IF(16, __VA_ARGS__)  \
  EP_WGMMA_IF(32, __VA_ARGS__)  \
  EP_WGMMA_IF(48, __VA_ARGS__)  \
  EP_WGMMA_IF(64, __VA_ARGS__)  \
  EP_WGMMA_IF(80, __VA_ARGS__)  \
  EP_WGMMA_IF(96, __VA_ARGS__)  \
  EP_WGMMA_IF(112, __VA_ARGS__) \
  EP_WGMMA_IF(128, __VA_ARGS__)

template <int N>
EP_DEVICE void add_bf16_product(Sums& sums, uint64_t a, uint64_t b) {
  EP_WGMMA("", "k16.f32.bf16.bf16", "%64, %65, 1, 1, 1, 0, 0;", "l"(a), "l"(b))
}

// a[i] is of row quad + 8 * (i % 2): the place-th word of its (i / 2)-th 16 bytes.
template <int N>
EP_DEVICE void add_bf16_product(Sums& sums, const uint32_t (&a)[4], uint64_t b) {
  EP_WGMMA("", "k16.f32.bf16.bf16", "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;", "r"(a[0]), "r"(a[1]),
           "r"(a[2]), "r"(a[3]), "l"(b))
}

template <int N>
EP_DEVICE void add_f16_product(Sums& sums, const uint32_t (&a)[4], uint64_t b) {
  EP_WGMMA("", "k16.f32.f16.f16", "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;", "r"(a[0]), "r"(a[1]),
           "r"(a[2]), "r"(a[3]), "l"(b))
}

template <int N>
EP_DEVICE void fp8_product(Sums& sums, uint64_t a, uint64_t b, bool adds) {
  EP_WGMMA("{ .reg .pred adds; setp.ne.u32 adds, %66, 0; ", "k32.f32.e4m3.e4m3",
           "%64, %65, adds, 1, 1; }", "l"(a), "l"(b), "r"(int{adds}))
}

template <int N>
EP_DEVICE void fp8_product(Sums& sums, const uint32_t (&a)[4], uint64_t b, bool adds) {
  EP_WGMMA("{ .reg .pred adds; setp.ne.u32 adds, %69, 0; ", "k32.f32.e4m3.e4m3",
           "{%64, %65, %66, %67}, %68, adds, 1, 1; }", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
           "l"(b), "r"(int{adds}))
}

}  // namespace ep
