# What the alerts and the dashboard are built on. A group is the ranks of one server, and is named
# by the target label ep_group. An idle group has no ratio and no quantile, instead of NaN.
# In a pipeline, a rank is compared only with those of its pp_stage. Elsewhere that label is absent.

groups:
  - name: ep-plugin-waiting
    rules:
      # Ranks make the same calls, so this also tells which of them have fresh figures.
      - record: ep_rank:ep_plugin_layer_calls:rate1m
        expr: |
          sum by (ep_group, pp_stage, ep_rank) (
            rate(ep_plugin_layer_duration_seconds_count{ep_group!=""}[1m])
          ) > 0

      - record: ep_group:ep_plugin_other_ranks:count
        expr: count by (ep_group, pp_stage) (ep_rank:ep_plugin_layer_calls:rate1m) - 1 > 0

      # For each call and not each second, or a rank that missed some scrapes would seem quick.
      - record: ep_rank:ep_plugin_exchange_seconds:mean1m
        expr: |
          sum by (ep_group, pp_stage, ep_rank) (
            rate(ep_plugin_phase_duration_seconds_sum{phase=~"dispatch|combine"}[1m])
          )
          / ep_rank:ep_plugin_layer_calls:rate1m

      # The share of wall time that the other ranks of its stage, on average, wait for this one.
      - record: ep_rank:ep_plugin_waited_for:ratio1m
        expr: |
          sum by (ep_group, pp_stage, ep_rank) (
            label_replace(
              avg by (ep_group, pp_stage, peer) (
                rate(ep_plugin_peer_wait_seconds_total[1m])
                and on (ep_group, ep_rank) ep_rank:ep_plugin_layer_calls:rate1m
              ),
              "ep_rank", "$1", "peer", "(.*)"
            )
          )
          and on (ep_group, pp_stage) ep_group:ep_plugin_other_ranks:count
        labels:
          basis: peer_wait

      # The same where the transport cannot see who came last. A late rank waits for nobody, so
      # its dispatch and combine are shorter than the others' by as much as it is late.
      - record: ep_rank:ep_plugin_waited_for:ratio1m
        expr: |
          clamp_min(
            (
              sum by (ep_group, pp_stage) (ep_rank:ep_plugin_exchange_seconds:mean1m)
              - on (ep_group, pp_stage) group_right ep_rank:ep_plugin_exchange_seconds:mean1m
            )
            / on (ep_group, pp_stage) group_left ep_group:ep_plugin_other_ranks:count
            - ep_rank:ep_plugin_exchange_seconds:mean1m,
            0
          )
          * on (ep_group, pp_stage) group_left
            max by (ep_group, pp_stage) (ep_rank:ep_plugin_layer_calls:rate1m)
          unless on (ep_group, pp_stage) ep_rank:ep_plugin_waited_for:ratio1m{basis="peer_wait"}
        labels:
          basis: exchange_time

  - name: ep-plugin-load
    interval: 1m
    rules:
      # Without the ranks whose figures stand still, which would seem to have no load.
      - record: ep_rank_layer:ep_plugin_expert_tokens:rate5m
        expr: |
          sum by (ep_group, pp_stage, ep_rank, layer) (
            rate(ep_plugin_expert_tokens_total{ep_group!=""}[5m])
          )
          and on (ep_group, ep_rank) rate(ep_plugin_layer_duration_seconds_count[5m]) > 0

      # The fullest rank over the mean: 1 is even, and the number of ranks is the worst.
      - record: layer:ep_plugin_imbalance:ratio5m
        expr: |
          max by (ep_group, layer) (ep_rank_layer:ep_plugin_expert_tokens:rate5m)
          / (avg by (ep_group, layer) (ep_rank_layer:ep_plugin_expert_tokens:rate5m) > 0)

      - record: ep_group:ep_plugin_imbalance:ratio5m
        expr: |
          max by (ep_group) (
            sum without (layer) (ep_rank_layer:ep_plugin_expert_tokens:rate5m)
            / on (ep_group, pp_stage) group_left () (
              avg by (ep_group, pp_stage) (
                sum without (layer) (ep_rank_layer:ep_plugin_expert_tokens:rate5m)
              ) > 0
            )
          )

      # Within a batch class, as their mix moves with traffic, and from some 1,000 calls a rank.
      - record: batch:ep_plugin_layer_duration_seconds:p99_5m
        expr: |
          histogram_quantile(0.99, sum by (ep_group, batch, le) (
            rate(ep_plugin_layer_duration_seconds_bucket{ep_group!=""}[5m])
          ))
          and max by (ep_group, batch) (rate(ep_plugin_layer_duration_seconds_count[5m])) > 3

      # What that p99 stayed under for nine tenths of the last day, given 30 minutes of traffic.
      # It outlasts a restart, so a new version is held to the old one's.
      - record: batch:ep_plugin_layer_duration_seconds:usual_p99
        expr: |
          quantile_over_time(0.9, batch:ep_plugin_layer_duration_seconds:p99_5m[1d:1m] offset 30m)
          and count_over_time(batch:ep_plugin_layer_duration_seconds:p99_5m[1d:1m] offset 30m) >= 30
