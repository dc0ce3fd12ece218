// Counts tokens, bytes and bad values. Unless said otherwise, all threads of a team call together.
#pragma once

#include "common/activation_types.h"
#include "common/thread_utils.h"
#include "metrics/metrics_api.h"

namespace ep {

// The items first, first + stride, ... that one thread counts.
struct GridStride {
  int first, stride;
};

EP_DEVICE void add_if_any(uint64_t* counter, int count) {
  if (count) atomic_add(counter, static_cast<uint64_t>(count));
}

EP_DEVICE void add_for_team(uint64_t* counter, int count) {
  count = team_sum(count);
  if (team_lane() == 0) add_if_any(counter, count);
}

EP_DEVICE bool is_invalid_id(int id, int num_experts) { return id < -1 || id >= num_experts; }

// `rows` went to other ranks and came back. One team of a grid is `first`.
EP_DEVICE void add_traffic(Counters& counters, const Traffic& traffic, int rows, bool first) {
  rows = team_sum(rows);
  const int phase = team_lane();
  if (phase > 1) return;
  const uint64_t fixed = phase ? traffic.fixed_back : traffic.fixed_out;
  const uint64_t bytes = rows * (phase ? traffic.row_back : traffic.row_out) + (first ? fixed : 0);
  if (bytes) atomic_add(&counters.sent_bytes[phase], bytes);
}

// What this rank brought to the layer. A token with no valid id is padding.
template <class Routes>
EP_DEVICE void count_input(Counters& counters, const Routes& routing, const Traffic& traffic,
                           GridStride share) {
  const auto owner = [&](int id) {
    if (id < 0 || id >= routing.num_global) return -1;
    return traffic.experts_per_rank ? id / traffic.experts_per_rank : traffic.rank;
  };
  int tokens = 0, rows = 0, invalid = 0;
  for (int pair = share.first; pair < routing.num_pairs; pair += share.stride) {
    const int id = routing.ids[pair], rank = owner(id);
    bool new_token = rank >= 0, new_row = rank >= 0 && rank != traffic.rank;
    for (int earlier = pair - pair % routing.topk; earlier < pair && (new_token || new_row);
         ++earlier) {
      const int other = owner(routing.ids[earlier]);
      new_token &= other < 0;
      new_row &= other != rank;
    }
    tokens += new_token;
    rows += new_row;
    invalid += is_invalid_id(id, routing.num_global);
  }
  add_for_team(&counters.tokens, tokens);
  add_traffic(counters, traffic, rows, share.first < kTeam);
  add_if_any(&counters.invalid_ids, invalid);
}

// The place of a pair's expert on this rank, or -1. For any thread.
template <class Args>
EP_DEVICE int local_expert(const Args& args, int pair) {
  if (pair >= args.num_pairs) return -1;
  int expert = args.ids[pair];
  if (expert < 0 || expert >= args.num_global) return -1;
  if (args.expert_map) expert = args.expert_map[expert];
  return expert >= 0 && expert < args.num_local ? expert : -1;
}

// What this rank's experts were given.
template <class Routes>
EP_DEVICE void count_load(const Span& span, const Routes& routing, GridStride share) {
  int pairs = 0;
  for (int pair = share.first; pair < routing.num_pairs; pair += share.stride) {
    const int expert = local_expert(routing, pair);
    pairs += expert >= 0;
    if (expert >= 0 && expert < span.num_experts) atomic_add(&span.per_expert[expert], uint64_t{1});
  }
  add_for_team(&span.counters->expert_tokens[span.layer], pairs);
}

// All that a call of our experts counts, but for its time. A `route` of -1 is not counted.
EP_DEVICE void count_call(const Span& span, const Routing& routing, int route, GridStride share) {
  if (route >= 0 && share.first == 0) atomic_add(&span.counters->routes[route], uint64_t{1});
  count_load(span, routing, share);
  if (span.alone) count_input(*span.counters, routing, {}, share);
}

// For any thread.
template <class Type, int N>
EP_DEVICE int count_nonfinite(const Pack<Type, N>& pack) {
  constexpr uint32_t kExponent = 0x7F800000;
  int count = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    count += (float_to_bits(Type::widen(pack.items[i])) & kExponent) == kExponent;
  }
  return count;
}

}  // namespace ep
