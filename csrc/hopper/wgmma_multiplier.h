// A group of a block that empties the ring. Weights take wgmma's fixed side and pairs its free one,
// so a tile costs what it holds. The results are turned in shared memory, to a line for each pair.
#pragma once

#include "hopper/wgmma_formats.h"
#include "hopper/wgmma_gguf.h"
#include "hopper/wgmma_tile_scheduler.h"

namespace ep {

template <class Format, class S>
class Multiplier {
 public:
  EP_DEVICE Multiplier(const Matmul& matmul, int group)
      : matmul_(matmul),
        at_(matmul.layout),
        args_(matmul.args),
        jobs_(matmul),
        ring_(at_),
        group_(group) {}

  EP_DEVICE void run() {
    !S::kGated&& args_.progress ? see_ended_kernels() : wait_for_last_kernel();
    for (JobQueue queue(at_);;) {
      const Job job = queue.next();
      // Even where the tiles were waited for, this kernel must not end before the last.
      if (!job.tile.num_rows) return wait_for_last_kernel();
      steps_ = job.part(matmul_).steps;
      if constexpr (!S::kGated) place_ = find_place(job, 0);
      if (kHasRowScales<Format> && (!S::kSplit || group_ == 0)) copy_row_scale(job);
      work_on(job);
      if (S::kGated && args_.progress && (!S::kSplit || group_ == 0)) {
        barrier();
        if (me() == 0) add_after_writes(jobs_.progress_of(job), kGroupRows);
      }
      // Or ptxas takes the lanes to have parted. It then works out wgmma's operands in each lane's
      // registers, and moves them over while the tensor cores wait.
      __syncwarp();
    }
  }

 private:
  // A wide block has all 128 values that are converted together.
  static constexpr bool kConverts = S::kGated && S::kWide && Format::kConverts;

  static EP_DEVICE int me() { return threadIdx.x % kGroup; }

  EP_DEVICE void work_on(const Job& job) {
    const int pairs = job.tile.num_rows;
    if constexpr (S::kTail > 0) {
      if (pairs > S::kPairs) return work_with_tail<S::kTail>(job);
    }
    if constexpr (S::kSplit) {
      work_on_half(job);
    } else if constexpr (S::kWide && kIsFp8<Format>) {
      pairs <= 48 ? work<48>(job) : pairs <= 64 ? work_in_runs<1>(job) : work_in_runs<2>(job);
    } else {
      work<S::kPairs>(job);
    }
  }

  // With the narrowest instruction that holds the tile's pairs.
  template <int N>
  EP_DEVICE void work(const Job& job) {
    if constexpr (constexpr int kNarrower = N - kPairsApart<Format>; kNarrower > 0) {
      if (job.tile.num_rows <= kNarrower) return work<kNarrower>(job);
    }
    Sums sums[kHalves] = {};
    for (Sums& half : sums) pin<N>(half);
    multiply<N>(sums);
    for (Sums& half : sums) pin<N>(half);
    finish_halves<N>(sums, job);
  }

  template <int N, int Halves>
  EP_DEVICE void multiply(Sums (&sums)[Halves]) {
    if constexpr (kHasRecords<Format>) {
      Format::template multiply<N>(sums, ring_, group_, steps_, matmul_.record_bytes());
    } else {
      Format::template multiply<N>(sums, ring_, group_, steps_);
    }
  }

  // The second group hands its sums to the first.
  EP_DEVICE void work_on_half(const Job& job) {
    constexpr int N = S::kPairs;
    Sums own[1] = {}, sums[kHalves];
    pin<N>(own[0]);
    multiply<N>(own);
    pin<N>(own[0]);
    float* handed = reinterpret_cast<float*>(shared_memory() + at_.second_half) + me();
    named_barrier<2, kHalves * kGroup>();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (group_ > 0) handed[i * kGroup] = own[0][i];
    }
    named_barrier<2, kHalves * kGroup>();
    if (group_ > 0) return;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      sums[0][i] = own[0][i];
      sums[1][i] = handed[i * kGroup];
    }
    finish_halves<N>(sums, job);
  }

  template <int Tail>
  EP_DEVICE void work_with_tail(const Job& job) {
    if constexpr (Tail > 16) {
      if (job.tile.num_rows <= S::kPairs + Tail - 16) return work_with_tail<Tail - 16>(job);
    }
    constexpr bool kInRuns = kIsFp8<Format>;
    Sums sums[2 * kHalves] = {};
    const auto pin_all = [&] {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        pin<S::kPairs>(sums[half]);
        pin<Tail>(sums[kHalves + half]);
      }
    };
    pin_all();
    if constexpr (kInRuns) {
      Format::template multiply_runs<2, Tail>(sums, ring_, group_, steps_);
    } else {
      Format::template multiply<S::kPairs, Tail>(sums, ring_, group_, steps_);
    }
    pin_all();
    const int place = S::kGated ? 0 : find_place(job, S::kPairs);
    kInRuns ? finish_runs<2>(sums, job) : finish_halves<S::kPairs>(sums, job);
    place_ = place;
    finish_halves<Tail>(sums + kHalves, from_pair(job, S::kPairs));
  }

  static EP_DEVICE Job from_pair(Job job, int first) {
    job.tile.first_row += first;
    job.tile.num_rows -= first;
    return job;
  }

  template <int N, int First = 0>
  EP_DEVICE void finish_halves(const Sums* sums, const Job& job) const {
    constexpr int kCount = N - First < kTurnPairs ? N - First : kTurnPairs;
    finish<kCount>(
        job, First,
        [&](int half, int i) {
          return scaled(sums[half][First / 2 + i], half, own_row() + i / 2 % 2 * 8);
        },
        [&](auto value) {
          const int lane = lane_index();
          const Shared target = shared_address(lines(group_)) +
                                swizzled(lane / 16 * 8 + lane % 8, me() / kWave * 2 + lane / 8 % 2);
#pragma unroll
          for (int first = 0; first < kCount; first += 16) {
            store_transposed(target + first * kLine, pack(value, first / 2).words);
          }
        });
    if constexpr (First + kCount < N) finish_halves<N, First + kCount>(sums, job);
  }

  template <int Runs>
  EP_DEVICE void work_in_runs(const Job& job) {
    Sums sums[Runs] = {};
    Format::template multiply_runs<Runs>(sums, ring_, group_, steps_);
    finish_runs<Runs>(sums, job);
  }

  template <int Runs>
  EP_DEVICE void finish_runs(const Sums* sums, const Job& job) const {
    static_assert(kTurnPairs == kGroupRows);
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const auto sum = [&](int half, int i) {
        return scaled(sums[run][32 * half + i], half, i / 4 * 8 + lane_index() % 4 * 2 + i % 2);
      };
      finish<kTurnPairs>(job, run * kTurnPairs, sum, [&](auto value) {
        const int line = me() / kWave * 16 + lane_index() % 16;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int offset = swizzled(line, 2 * i + lane_index() / 16);
          store_straight(shared_address(lines(group_)) + offset, pack(value, 8 * i).words);
        }
      });
    }
  }

  struct Packed {
    uint32_t words[4];
  };

  template <class Value>
  static EP_DEVICE Packed pack(Value value, int first) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float low = value(first + 2 * i), high = value(first + 2 * i + 1);
      packed.words[i] = kIsHalf<Format> ? to_f16x2(low, high) : to_bf16x2(low, high);
    }
    return packed;
  }

  // For N pairs from `first`. `sum(half, i)` is one of this thread's sums, and `turn(value)` writes
  // each `value(i)` to the lines.
  template <int N, class Sum, class Turn>
  EP_DEVICE void finish(const Job& job, int first, Sum sum, Turn turn) const {
    if constexpr (kHasRowScales<Format>) finish_copies();
    if constexpr (S::kGated) {
      barrier();
      turn([&](int i) { return swiglu(sum(0, i), sum(1, i), args_.limit); });
      barrier();
      store_swiglu<N>(from_pair(job, first));
    } else {
      Places<N> places;
#pragma unroll
      for (int i = 0; i < N / 16; ++i) {
        places.rows[i] = team_read(place_, first / 4 + 4 * i + lane_index() / 8);
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        barrier();
        turn([&](int i) { return sum(half, i); });
        barrier();
        store_lines(job.part(matmul_), places, job.row_of<S>(half));
      }
    }
  }

  // A thread copies one while the products run, which needs no register. The barriers of finish()
  // stand between that and each reading. Where there are records, it follows those of the last
  // step.
  EP_DEVICE void copy_row_scale(const Job& job) const {
    const int half = me() / kGroupRows, step = kHasRecords<Format> ? steps_ : 0;
    const int row = job.row_of<S>(half) + group_ * kGroupRows + me() % kGroupRows;
    const Matrix& matrix = job.part(matmul_).matrices[half];
    copy_bytes<4>(shared_address(row_scales() + me()),
                  matrix.scales + job.expert() * matrix.scales_expert_stride +
                      row * matrix.scales_row_stride + step * matrix.scales_step_stride,
                  true);
    __syncwarp();  // as in run(); without it, ptxas also serializes FP8's products
  }
  EP_DEVICE float scaled(float sum, int half, int row) const {
    return kHasRowScales<Format> ? sum * row_scales()[half * kGroupRows + row] : sum;
  }
  EP_DEVICE float* row_scales() const {
    return reinterpret_cast<float*>(shared_memory() + at_.table()) + stage_row(group_, 0);
  }

  static EP_DEVICE float swiglu(float gate, float up, float limit) {
    gate = at_most(gate, limit);
    return gate * sigmoid(gate) * at_most_in_size(up, limit);
  }

  // Its rows stay in grouped order.
  template <int N>
  EP_DEVICE void store_swiglu(const Job& job) const {
    const Part& part = job.part(matmul_);
    if constexpr (kConverts) {
      const int index = threadIdx.x % kUnitsPerScale, pairs = min_of(job.tile.num_rows, N);
#pragma unroll
      for (int first = 0; first < N; first += S::kGroups * 16) {
        const int pair = first + threadIdx.x / kUnitsPerScale;
        const bool live = pair < pairs;
        const auto piece = [&](int i) -> const void* {
          return lines(i / 8) + swizzled(live ? pair : 0, i % 8);
        };
        Format::store(Format::gather(piece, index), live, part.out, part.out_scales,
                      job.tile.first_row + pair, part.rows / kFp8Unit, job.row / kFp8Unit + index);
      }
    } else {
      Places<N> places;
#pragma unroll
      for (int i = 0; i < N / 16; ++i) {
        const int pair = 16 * i + me() / 8;
        places.rows[i] = pair < job.tile.num_rows ? job.tile.first_row + pair : -1;
      }
      store_lines(part, places, job.row);
    }
  }

  // The rows of `out` that this thread writes to, or -1.
  template <int N>
  struct Places {
    int rows[N / 16];
  };

  // A lane holds one of its warp's places in down's `out`. It asks before the products, which hide
  // the wait.
  EP_DEVICE int find_place(const Job& job, int first) const {
    const int pair = first + lane_index() / 4 * 16 + me() / kWave * 4 + lane_index() % 4;
    if (pair >= job.tile.num_rows) return -1;
    const int position = job.tile.first_row + pair;
    return job.is_shared() ? position : jobs_.pair_at(position);
  }

  template <int N>
  EP_DEVICE void store_lines(const Part& part, const Places<N>& places, int row) const {
    const int piece = me() % 8;
    const int within = 2 * (row + group_ * kGroupRows) + 16 * piece;
    const char* own = lines(group_) + swizzled(me() / 8, piece);
    Bytes16 pieces[N / 16] = {};
#pragma unroll
    for (int i = 0; i < N / 16; ++i) {
      if (places.rows[i] >= 0) pieces[i] = *reinterpret_cast<const Bytes16*>(own + 16 * i * kLine);
    }
    const auto store = [&](auto out_of) {
#pragma unroll
      for (int i = 0; i < N / 16; ++i) {
        const int place = places.rows[i];
        if (place < 0) continue;
        *reinterpret_cast<Bytes16*>(out_of(place) + within + int64_t{place} * (2 * part.rows)) =
            pieces[i];
      }
    };
    const WgmmaHomes& homes = args_.homes;
    if (S::kGated || !homes.pairs) return store([out = part.out](int) { return out; });
    store([&](int pair) { return homes.out[matmul_.home_pairs.divide(homes.first + pair)]; });
  }

  EP_DEVICE void barrier() const {
    if (kConverts) return named_barrier<1, S::kGroups * kGroup>();
    if (S::kWide && group_ > 0) return named_barrier<2, kGroup>();
    named_barrier<1, kGroup>();
  }
  EP_DEVICE char* lines(int group) const {
    return shared_memory() + at_.results + group * at_.result_bytes;
  }

  const Matmul& matmul_;
  const Layout& at_;
  const WgmmaArgs& args_;
  const TileScheduler<S> jobs_;
  StageRing ring_;
  const int group_;
  int steps_, place_;  // of the job at hand
};

}  // namespace ep
