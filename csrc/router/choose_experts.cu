// Scores, groups and top-k, with a team for each token. Each group has some neighbouring lanes,
// which hold its experts in turn. Of equals the first is taken, and whatever the logits are, NaN
// too, a token gets valid experts that all differ.
#include <algorithm>
#include <limits>

#include "common/activation_types.h"
#include "common/thread_utils.h"
#include "router/router_api.h"

namespace ep {
namespace {

constexpr int kTeams = 4, kThreads = kTeams * kTeam;
constexpr int kAbsent = std::numeric_limits<int>::min();

// Keys are in the order of their values, and above kAbsent. This is its own inverse.
EP_DEVICE int flip_if_negative(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }
EP_DEVICE int key_of(float value) {
  return max_of(flip_if_negative(float_to_bits(value)), kAbsent + 1);
}
EP_DEVICE float value_of(int key) { return bits_to_float(flip_if_negative(key)); }

template <int N>
EP_DEVICE int largest(const int (&keys)[N]) {
  int best = keys[0];
#pragma unroll
  for (int i = 1; i < N; ++i) best = max_of(best, keys[i]);
  return best;
}

// As log(1 + t) = 2 atanh(t / (2 + t)), by a series that needs no branch. Its error is below 1e-7.
EP_DEVICE float softplus(float value) {
  const float power = expf(-fabsf(value)), ratio = power * quick_inverse(2 + power);
  float series = 0;
#pragma unroll
  for (int term = 13; term > 0; term -= 2) series = fmaf(series, ratio * ratio, 2.0f / term);
  return fmaf(series, ratio, fmaxf(value, 0));
}

template <int N>
EP_DEVICE void to_scores(float (&values)[N], Scoring scoring) {
  if (scoring == Scoring::sigmoid) {
#pragma unroll
    for (float& value : values) value = quick_inverse(1 + expf(-value));
  } else if (scoring == Scoring::sqrtsoftplus) {
#pragma unroll
    for (float& value : values) value = quick_root(softplus(value));
  } else {
    int keys[N];
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = key_of(values[i]);
    const float most = value_of(team_max(largest(keys)));
    float sum = 0;
#pragma unroll
    for (float& value : values) sum += value = expf(value - most);
    const float inverse = quick_inverse(team_total(sum));
#pragma unroll
    for (float& value : values) value *= inverse;
  }
}

template <int N>
EP_DEVICE bool is_in_kept_group(const ChoiceArgs& args, const int (&keys)[N]) {
  int best = kAbsent, second = kAbsent;
  const auto add = [&](int key) {
    second = max_of(second, min_of(best, key));
    best = max_of(best, key);
  };
#pragma unroll
  for (int key : keys) add(key);
  for (int mask = 1; mask < args.group_lanes; mask *= 2) {
    const int other_best = team_read(best, team_lane() ^ mask);
    second = max_of(second, team_read(second, team_lane() ^ mask));
    add(other_best);
  }
  const int own = args.bias ? key_of(value_of(best) + value_of(second)) : best;
  int better = 0;
#ifndef __HIP__  // which cannot unroll a loop of shuffles by an unknown count
#pragma unroll 8
#endif
  for (int group = 0; group < args.groups; ++group) {
    const int other = team_read(own, group * args.group_lanes);
    better += (other > own) | ((other == own) & ((group + 1) * args.group_lanes <= team_lane()));
  }
  return better < args.kept_groups;
}

// A lane has up to N experts. Its loads take no branch, so that all are in flight at once.
template <class Type, int N>
EP_BOUNDED_KERNEL(kThreads, 1)
void choice_kernel(ChoiceArgs args) {
  EP_SHARED(float, all_scores, kTeams * kTeam * N);
  let_next_kernel_start();
  const int team = team_index(), lane = team_lane();
  const int lanes = args.group_lanes, size = args.experts / args.groups;
  const int first = lane / lanes * size + lane % lanes;
  const int end = min_of((lane / lanes + 1) * size, args.experts);
  const int64_t token = int64_t{blockIdx.x} * kTeams + team;
  if (token >= args.tokens) return;
  float* scores = all_scores + team * kTeam * N;
  float values[N], biases[N] = {};
  if (args.bias) {
#pragma unroll
    for (int i = 0; i < N; ++i) biases[i] = args.bias[min_of(first + i * lanes, end - 1)];
  }
  wait_for_last_kernel();
  const auto* logits =
      static_cast<const typename Type::Storage*>(args.logits) + token * args.experts;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = Type::widen(logits[min_of(first + i * lanes, end - 1)]);
  const bool is_padding = args.padding && args.padding[token];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = first + i * lanes < end ? values[i] : -INFINITY;
  to_scores(values, args.scoring);
  int keys[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int expert = first + i * lanes;
    keys[i] = expert < end ? key_of(values[i] + biases[i]) : kAbsent;
    if (expert < end) scores[expert] = values[i];
  }
  if (args.groups > 1 && !is_in_kept_group(args, keys)) {
#pragma unroll
    for (int& key : keys) key = kAbsent;
  }

  int id = 0;  // of the slot that has this lane's number
  for (int slot = 0; slot < args.topk; ++slot) {
    const int own = largest(keys), best = team_max(own);
    int holder = args.experts;  // of its own best, which it finds while the team finds the best
#pragma unroll
    for (int i = N - 1; i >= 0; --i) holder = keys[i] == own ? first + i * lanes : holder;
    const int chosen = -team_max(own == best ? -holder : kAbsent);
#pragma unroll
    for (int i = 0; i < N; ++i) keys[i] = first + i * lanes == chosen ? kAbsent : keys[i];
    if (lane == slot) id = chosen;
  }
  team_barrier();
  float weight = lane < args.topk ? scores[id] : 0;
  if (args.renormalize) weight *= quick_inverse(team_total(weight) + 1e-20f);
  if (lane >= args.topk) return;
  args.ids[token * args.topk + lane] = is_padding ? -1 : id;
  args.weights[token * args.topk + lane] = is_padding ? 0 : weight * args.scale;
}

}  // namespace

void choose_experts(ChoiceArgs args, DType dtype, uintptr_t stream) {
  constexpr int kMostInLane = kMaxRouterExperts / kTeam;
  if (args.kept_groups == args.groups) args.groups = args.kept_groups = 1;
  args.group_lanes = kTeam;
  while (args.group_lanes > 1 && args.group_lanes * args.groups > kTeam) args.group_lanes /= 2;
  const int size = args.experts / args.groups, each = ceil_div(size, args.group_lanes);
  if (args.groups > kTeam || each > kMostInLane ||
      args.topk > std::min(kMaxTopk, args.kept_groups * size)) {
    throw std::invalid_argument("the router kernel cannot take this shape");
  }
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    const auto kernel = each <= 2   ? choice_kernel<Type, 2>
                        : each <= 8 ? choice_kernel<Type, 8>
                                    : choice_kernel<Type, kMostInLane>;
    share_units_with_large_blocks(kernel);
    launch_early(kernel, ceil_div(args.tokens, kTeams), kThreads, stream, args);
  });
}

}  // namespace ep
