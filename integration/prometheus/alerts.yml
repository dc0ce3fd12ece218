# These need recording.yml. Each `runbook` is a path in ep-plugin's repository.

groups:
  # A lost rank ends the server within timeout_s, 30 s by default, and its metrics with it. So these
  # fire at once, and go on firing for long enough to be delivered. A late rank ends nothing.
  - name: ep-plugin-faults
    rules:
      - alert: EpPluginStalled
        expr: max by (ep_group) (ep_plugin_stall_seconds{ep_group!=""}) > 10
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.ep_group }} has been in a step without progress for
            {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#eppluginstalled

      # The series exists only from 10 s of lateness on.
      - alert: EpPluginRankLate
        expr: max by (ep_group, peer, place) (ep_plugin_late_seconds{ep_group!=""})
        keep_firing_for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.peer }} has held {{ $labels.ep_group }} up for
            {{ $value | humanizeDuration }}, in {{ $labels.place }}.
          runbook: docs/runbook.md#eppluginranklate

      # Two scrapes with one value, since the worker's clock may differ from Prometheus's.
      - alert: EpPluginRankSilent
        expr: |
          group by (ep_group, instance, ep_rank) (
            ep_plugin_last_export_timestamp_seconds{ep_group!=""}
              == ep_plugin_last_export_timestamp_seconds offset 10s
            and timestamp(ep_plugin_last_export_timestamp_seconds)
              - timestamp(ep_plugin_last_export_timestamp_seconds offset 10s) > 8
          )
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Rank {{ $labels.ep_rank }} of {{ $labels.ep_group }}, on {{ $labels.instance }}, has
            stopped writing its metrics.
          runbook: docs/runbook.md#eppluginranksilent

      - alert: EpPluginTimedOut
        expr: sum by (ep_group) (ep_plugin_timeouts_total{ep_group!=""}) > 0
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: A rank of {{ $labels.ep_group }} gave up waiting for another rank, and exits.
          runbook: docs/runbook.md#epplugintimedout

  # increase() misses what was counted before a server's first scrape, hence each second clause.
  - name: ep-plugin-results
    rules:
      - alert: EpPluginNonFiniteOutput
        expr: |
          group by (ep_group, ep_rank) (
            increase(ep_plugin_nonfinite_outputs_total{ep_group!=""}[10m]) > 0
            or ep_plugin_nonfinite_outputs_total{ep_group!=""} > 0
              unless last_over_time(ep_plugin_nonfinite_outputs_total[30m] offset 10m) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: >-
            MoE layers on rank {{ $labels.ep_rank }} of {{ $labels.ep_group }} have put out NaN or
            infinity.
          runbook: docs/runbook.md#eppluginnonfiniteoutput

      - alert: EpPluginInvalidExpertIds
        expr: |
          group by (ep_group, ep_rank) (
            increase(ep_plugin_invalid_ids_total{ep_group!=""}[10m]) > 0
            or ep_plugin_invalid_ids_total{ep_group!=""} > 0
              unless last_over_time(ep_plugin_invalid_ids_total[30m] offset 10m) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: >-
            The router on rank {{ $labels.ep_rank }} of {{ $labels.ep_group }} has chosen experts
            that do not exist.
          runbook: docs/runbook.md#epplugininvalidexpertids

  - name: ep-plugin-speed
    rules:
      # Someone always comes last. A straggler costs a fifth of the time, and twice the others' mean.
      - alert: EpPluginStraggler
        expr: |
          ep_rank:ep_plugin_waited_for:ratio1m > 0.2
          and ep_rank:ep_plugin_waited_for:ratio1m > 2 * (
            sum by (ep_group, pp_stage) (ep_rank:ep_plugin_waited_for:ratio1m)
            - on (ep_group, pp_stage) group_right ep_rank:ep_plugin_waited_for:ratio1m
          ) / on (ep_group, pp_stage) group_left ep_group:ep_plugin_other_ranks:count
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            The other ranks of {{ $labels.ep_group }} spend {{ $value | humanizePercentage }} of
            their time waiting for rank {{ $labels.ep_rank }}.
          runbook: docs/runbook.md#eppluginstraggler

      # The buckets double, so a p99 that only just crosses an edge can seem to double too.
      - alert: EpPluginTailRegression
        expr: |
          batch:ep_plugin_layer_duration_seconds:p99_5m
          / batch:ep_plugin_layer_duration_seconds:usual_p99 > 2.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The p99 of a MoE layer in {{ $labels.ep_group }}, at {{ $labels.batch }} tokens, is
            {{ $value | printf "%.1f" }} times the usual.
          runbook: docs/runbook.md#epplugintailregression

      # Each layer waits for its own fullest rank, which the sum over all layers would hide.
      # Under 10 tokens a second for each rank and layer, the ratio is noise.
      - alert: EpPluginImbalance
        expr: |
          avg by (ep_group) (layer:ep_plugin_imbalance:ratio5m) > 1.5
          and avg by (ep_group) (ep_rank_layer:ep_plugin_expert_tokens:rate5m) > 10
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            In the average layer of {{ $labels.ep_group }}, the fullest rank computes
            {{ $value | printf "%.1f" }} times its share of the tokens.
          runbook: docs/runbook.md#eppluginimbalance

  - name: ep-plugin-set-up
    rules:
      - alert: EpPluginProfileMissed
        expr: |
          group by (ep_group, profile, family, differing) (
            ep_plugin_profile_status{ep_group!="", outcome="miss"}
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.ep_group }} runs family {{ $labels.family }} without profile
            {{ $labels.profile }}, which differs in {{ $labels.differing }}.
          runbook: docs/runbook.md#eppluginprofilemissed

      # Under --disable-log-stats, vLLM has only the metrics of its HTTP server.
      - alert: EpPluginNotLoaded
        expr: |
          group by (ep_group) (
            vllm:generation_tokens_total{ep_group!="", ep_plugin!="off"}
            or http_request_duration_highr_seconds_count{ep_group!="", ep_plugin!="off"}
          )
          unless on (ep_group) ep_plugin_info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: vLLM is up in {{ $labels.ep_group }}, with no metrics from ep-plugin.
          runbook: docs/runbook.md#eppluginnotloaded

      # count_values() makes a label of the number of ranks seen, to compare with the label `ranks`.
      - alert: EpPluginRanksMiscounted
        expr: |
          count by (ep_group) (ep_plugin_last_export_timestamp_seconds{ep_group!=""})
          * on (ep_group) group_right group by (ep_group, ranks) (ep_plugin_info)
          unless on (ep_group, ranks) count_values by (ep_group) (
            "ranks", count by (ep_group) (ep_plugin_last_export_timestamp_seconds)
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.ep_group }} has {{ $labels.ranks }} ranks, and Prometheus sees {{ $value }}.
          runbook: docs/runbook.md#eppluginranksmiscounted

      # A large model takes minutes to load, and nothing answers until then.
      - alert: EpPluginTargetDown
        expr: group by (ep_group, instance) (up{ep_group!="", ep_plugin!="off"} == 0)
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }} of {{ $labels.ep_group }}.
          runbook: docs/runbook.md#epplugintargetdown
