# promtool test rules cases.yml
#
# Most cases ask for ALERTS, so they also show that no other alert fires. Samples are 5 s apart:
# a counter of 0+500x60 grows by 100 a second for 5 minutes. Labels that no rule reads are left out.

rule_files: [recording.yml, alerts.yml]
evaluation_interval: 5s
group_eval_order:
  - ep-plugin-waiting
  - ep-plugin-load
  - ep-plugin-faults
  - ep-plugin-results
  - ep-plugin-speed
  - ep-plugin-set-up

tests:
  - name: a server that served for 5 minutes and then idles fires nothing
    interval: 5s
    input_series:
      - series: up{ep_group="a", instance="head"}
        values: 1x480
      - series: vllm:generation_tokens_total{ep_group="a"}
        values: 0+50x60 3000x420
      - series: ep_plugin_stall_seconds{ep_group="a", ep_rank="0"}
        values: 0x480
      - series: ep_plugin_timeouts_total{ep_group="a", ep_rank="0"}
        values: 0x480
      - series: ep_plugin_nonfinite_outputs_total{ep_group="a", ep_rank="0"}
        values: 0x480
      - series: ep_plugin_invalid_ids_total{ep_group="a", ep_rank="0"}
        values: 0x480
      - series: ep_plugin_profile_status{ep_group="a", ep_rank="0", outcome="none"}
        values: 1x480
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.001"}
        values: 0+500x60 30000x420
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="+Inf"}
        values: 0+500x60 30000x420
      - series: ep_plugin_info{ep_group="a", ep_rank="0", instance="head", ranks="2"}
        values: 1x480
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="0", instance="head"}
        values: 1000+5x480
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60 30000x420
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="0", peer="1"}
        values: 0+0.25x60 15x420
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="dispatch"}
        values: 0+1x60 60x420
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="0", layer="0"}
        values: 0+500x60 30000x420
      - series: ep_plugin_info{ep_group="a", ep_rank="1", instance="head", ranks="2"}
        values: 1x480
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="1", instance="head"}
        values: 1000+5x480
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60 30000x420
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="1", peer="0"}
        values: 0+0.25x60 15x420
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="dispatch"}
        values: 0+1x60 60x420
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="1", layer="0"}
        values: 0+500x60 30000x420
    promql_expr_test:
      - expr: max_over_time(ALERTS[40m])
        eval_time: 40m
        exp_samples: []
      - expr: '{__name__=~".+:(ratio|mean|p99).+"}'
        eval_time: 40m
        exp_samples: []

  - name: a restart fires nothing, though counters fall and one host answers a minute after the other
    interval: 5s
    input_series:
      - series: up{ep_group="a", instance="head"}
        values: 1x60 0x71 1x180
      - series: vllm:generation_tokens_total{ep_group="a"}
        values: 0+50x60 stale _x71 0+50x180
      - series: ep_plugin_info{ep_group="a", ep_rank="0", instance="head", ranks="2"}
        values: 1x60 stale _x71 1x180
      - series: ep_plugin_info{ep_group="a", ep_rank="1", instance="headless", ranks="2"}
        values: 1x60 stale _x59 1x192
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="0", instance="head"}
        values: 0+5x60 stale _x71 665+5x180
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="1", instance="headless"}
        values: 0+5x60 stale _x59 605+5x192
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60 stale _x71 0+500x180
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60 stale _x59 0x11 0+500x180
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="dispatch"}
        values: 0+3x60 stale _x71 0+3x180
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="dispatch"}
        values: 0+3x60 stale _x59 0x11 0+3x180
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="0", layer="0"}
        values: 0+500x60 stale _x71 0+500x180
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="1", layer="0"}
        values: 0+500x60 stale _x59 0x11 0+500x180
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[25m])
        eval_time: 25m
        exp_samples: []

  - name: targets without an ep_group are someone else's
    interval: 5s
    input_series:
      - series: up{job="other"}
        values: 0x200
      - series: vllm:generation_tokens_total{job="other"}
        values: 0x200
      - series: ep_plugin_stall_seconds{ep_rank="0"}
        values: 0+5x200
    promql_expr_test:
      - expr: max_over_time(ALERTS[16m])
        eval_time: 16m
        exp_samples: []

  - name: a stall fires within 15 s, and outlasts the server's exit; a pause of 8 s does not
    interval: 5s
    input_series:
      - series: ep_plugin_stall_seconds{ep_group="a", ep_rank="0"}
        values: 0 0+5x6 stale
      - series: ep_plugin_stall_seconds{ep_group="a", ep_rank="1"}
        values: 0 0+5x6 stale
      - series: ep_plugin_stall_seconds{ep_group="b", ep_rank="0"}
        values: 0 3 8 0x80
    promql_expr_test:
      - expr: max_over_time(ALERTS[15s])
        eval_time: 15s
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20s
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStalled", alertstate="firing", severity="critical", ep_group="a"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStalled", alertstate="firing", severity="critical", ep_group="a"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples: []

  - name: a late rank is named once, with its place, from the first scrape that shows it
    interval: 5s
    input_series:
      - series: ep_plugin_late_seconds{ep_group="a", ep_rank="0", peer="1", place="vLLM's sample_tokens"}
        values: _ _ _ 12+5x20 stale
      - series: ep_plugin_late_seconds{ep_group="a", ep_rank="1", peer="1", place="vLLM's sample_tokens"}
        values: _ _ _ 12+5x20 stale
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15s
        exp_samples:
          - labels: ALERTS{alertname="EpPluginRankLate", alertstate="firing", severity="warning", ep_group="a", peer="1", place="vLLM's sample_tokens"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []

  - name: a silent rank is named; a clock that is an hour slow, or a scrape each 30 s, is no silence
    interval: 5s
    input_series:
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="0", instance="head"}
        values: 3600+5x24
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="1", instance="head"}
        values: 3600+5x12 3660x11
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="b", ep_rank="0", instance="head"}
        values: 0+5x24
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="c", ep_rank="0", instance="head"}
        values: 0 _x5 30 _x5 60 _x5 90 _x5 120
    promql_expr_test:
      - expr: max_over_time(ALERTS[1m])
        eval_time: 1m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 70s
        exp_samples:
          - labels: ALERTS{alertname="EpPluginRankSilent", alertstate="firing", severity="critical", ep_group="a", instance="head", ep_rank="1"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginRankSilent", alertstate="firing", severity="critical", ep_group="a", instance="head", ep_rank="1"}
            value: 1

  - name: a timeout that one scrape sees outlasts the server's exit
    interval: 5s
    input_series:
      - series: ep_plugin_timeouts_total{ep_group="a", ep_rank="0"}
        values: 0 0 1 stale
      - series: ep_plugin_timeouts_total{ep_group="b", ep_rank="0"}
        values: 0x80
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginTimedOut", alertstate="firing", severity="critical", ep_group="a"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples: []

  - name: non-finite outputs fire for 10 minutes, also from before the first scrape
    interval: 5s
    input_series:
      - series: ep_plugin_nonfinite_outputs_total{ep_group="a", ep_rank="0"}
        values: 0x200
      - series: ep_plugin_nonfinite_outputs_total{ep_group="a", ep_rank="1"}
        values: 0x11 7x188
      - series: ep_plugin_nonfinite_outputs_total{ep_group="b", ep_rank="0"}
        values: 7x23 stale 7x175
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginNonFiniteOutput", alertstate="firing", severity="critical", ep_group="a", ep_rank="1"}
            value: 1
          - labels: ALERTS{alertname="EpPluginNonFiniteOutput", alertstate="firing", severity="critical", ep_group="b", ep_rank="0"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples: []

  - name: invalid ids fire for 10 minutes, also from before the first scrape
    interval: 5s
    input_series:
      - series: ep_plugin_invalid_ids_total{ep_group="a", ep_rank="0"}
        values: 0x200
      - series: ep_plugin_invalid_ids_total{ep_group="a", ep_rank="1"}
        values: 0x11 7x188
      - series: ep_plugin_invalid_ids_total{ep_group="b", ep_rank="0"}
        values: 7x23 stale 7x175
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginInvalidExpertIds", alertstate="firing", severity="critical", ep_group="a", ep_rank="1"}
            value: 1
          - labels: ALERTS{alertname="EpPluginInvalidExpertIds", alertstate="firing", severity="critical", ep_group="b", ep_rank="0"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples: []

  - name: a straggler is named, and not the same rank of another replica
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="2", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="0", peer="1"}
        values: 0+0.25x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="0", peer="2"}
        values: 0+2.5x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="1", peer="0"}
        values: 0+0.25x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="1", peer="2"}
        values: 0+2.5x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="2", peer="0"}
        values: 0+0.25x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="2", peer="1"}
        values: 0+0.25x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="0", peer="1"}
        values: 0+0.25x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="1", peer="0"}
        values: 0+0.25x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStraggler", alertstate="firing", severity="warning", ep_group="a", ep_rank="2", basis="peer_wait"}
            value: 1
      - expr: round(100 * ep_rank:ep_plugin_waited_for:ratio1m) > 10
        eval_time: 3m
        exp_samples:
          - labels: '{ep_group="a", ep_rank="2", basis="peer_wait"}'
            value: 50

  - name: no straggler where ranks wait much for each other (a), little for one (b), or briefly (c)
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="0", peer="1"}
        values: 0+2x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="a", ep_rank="1", peer="0"}
        values: 0+1.5x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="0", peer="1"}
        values: 0+0.75x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="b", ep_rank="0", phase="dispatch"}
        values: 0+3x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="1", peer="0"}
        values: 0+0x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="b", ep_rank="1", phase="dispatch"}
        values: 0+1x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="c", ep_rank="0", peer="1"}
        values: 0+4x12 48x47
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="c", ep_rank="1", peer="0"}
        values: 0x60
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[5m])
        eval_time: 5m
        exp_samples: []

  - name: in a pipeline, a rank is compared with its own stage; the other has more layers and waits less
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", pp_stage="0", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", pp_stage="0", ep_rank="0", phase="dispatch"}
        values: 0+3x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="0", ep_rank="0", layer="0"}
        values: 0+500x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", pp_stage="0", ep_rank="2", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", pp_stage="0", ep_rank="2", phase="dispatch"}
        values: 0+0.5x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="0", ep_rank="2", layer="0"}
        values: 0+500x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", pp_stage="1", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", pp_stage="1", ep_rank="1", phase="dispatch"}
        values: 0+0.25x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="1", ep_rank="1", layer="1"}
        values: 0+500x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="1", ep_rank="1", layer="2"}
        values: 0+500x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", pp_stage="1", ep_rank="3", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", pp_stage="1", ep_rank="3", phase="dispatch"}
        values: 0+0.25x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="1", ep_rank="3", layer="1"}
        values: 0+500x60
      - series: ep_plugin_expert_tokens_total{ep_group="a", pp_stage="1", ep_rank="3", layer="2"}
        values: 0+500x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStraggler", alertstate="firing", severity="warning", ep_group="a", pp_stage="0", ep_rank="2", basis="exchange_time"}
            value: 1
      - expr: round(100 * ep_rank:ep_plugin_waited_for:ratio1m) > 0
        eval_time: 3m
        exp_samples:
          - labels: '{ep_group="a", pp_stage="0", ep_rank="2", basis="exchange_time"}'
            value: 50
      - expr: round(100 * ep_group:ep_plugin_imbalance:ratio5m)
        eval_time: 5m
        exp_samples:
          - labels: '{ep_group="a"}'
            value: 100

  - name: without peer waits, the straggler is the rank with the shortest dispatch and combine
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="dispatch"}
        values: 0+0.75x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="combine"}
        values: 0+2.25x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="dispatch"}
        values: 0+0.75x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="combine"}
        values: 0+0.75x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="2", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="2", phase="dispatch"}
        values: 0+0.75x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="2", phase="combine"}
        values: 0+2.25x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="experts"}
        values: 0+3x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="0", peer="1"}
        values: 0+0.25x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_peer_wait_seconds_total{ep_group="b", ep_rank="1", peer="0"}
        values: 0+0.25x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStraggler", alertstate="firing", severity="warning", ep_group="a", ep_rank="1", basis="exchange_time"}
            value: 1
      - expr: round(100 * ep_rank:ep_plugin_waited_for:ratio1m) > 10
        eval_time: 3m
        exp_samples:
          - labels: '{ep_group="a", ep_rank="1", basis="exchange_time"}'
            value: 30

  - name: without peer waits, both ranks of a slow host are named
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="dispatch"}
        values: 0+4x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="dispatch"}
        values: 0+4x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="2", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="2", phase="dispatch"}
        values: 0+1x60
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="3", batch="1-8"}
        values: 0+500x60
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="3", phase="dispatch"}
        values: 0+1x60
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginStraggler", alertstate="firing", severity="warning", ep_group="a", ep_rank="2", basis="exchange_time"}
            value: 1
          - labels: ALERTS{alertname="EpPluginStraggler", alertstate="firing", severity="warning", ep_group="a", ep_rank="3", basis="exchange_time"}
            value: 1

  - name: no straggler on a slow network (a), with frozen figures (b), or with no dispatch (c)
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x300
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="0", phase="dispatch"}
        values: 0+4x300
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x300
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="a", ep_rank="1", phase="dispatch"}
        values: 0+3.5x300
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x300
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="b", ep_rank="0", phase="dispatch"}
        values: 0+4x300
      - series: ep_plugin_expert_tokens_total{ep_group="b", ep_rank="0", layer="0"}
        values: 0+500x300
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="1", batch="1-8"}
        values: 0+500x12 6000x287
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="b", ep_rank="1", phase="dispatch"}
        values: 0+4x12 48x287
      - series: ep_plugin_expert_tokens_total{ep_group="b", ep_rank="1", layer="0"}
        values: 0+500x12 6000x287
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="0", batch="1-8"}
        values: 0+500x300
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="c", ep_rank="0", phase="experts"}
        values: 0+4x300
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="1", batch="1-8"}
        values: 0+500x300
      - series: ep_plugin_phase_duration_seconds_sum{ep_group="c", ep_rank="1", phase="experts"}
        values: 0+1x300
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[25m])
        eval_time: 25m
        exp_samples: []

  - name: a tail regression fires when 4% of calls get 8 times as slow, across a restart
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x840 0+500x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.001"}
        values: 0+500x840 0+480x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.004"}
        values: 0+500x840 0+480x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.008"}
        values: 0+500x840 0+500x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="+Inf"}
        values: 0+500x840 0+500x239
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[80m])
        eval_time: 80m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 85m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginTailRegression", alertstate="firing", severity="warning", ep_group="a", batch="1-8"}
            value: 1

  - name: no tail regression from a bucket's edge (a), larger batches (b), few calls (c) or no past (d)
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.001"}
        values: 0+500x840 420000x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="0.002"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="a", ep_rank="0", batch="1-8", le="+Inf"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="1-8", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="1-8", le="0.001"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="1-8", le="0.004"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="1-8", le="0.008"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="1-8", le="+Inf"}
        values: 0+500x1080
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="513+"}
        values: 0+5x840 4700+500x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="513+", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="513+", le="0.001"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="513+", le="0.004"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="513+", le="0.008"}
        values: 0+5x840 4700+500x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="b", ep_rank="0", batch="513+", le="+Inf"}
        values: 0+5x840 4700+500x239
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="0", batch="1-8"}
        values: 0+5x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="c", ep_rank="0", batch="1-8", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="c", ep_rank="0", batch="1-8", le="0.001"}
        values: 0+5x840 4200x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="c", ep_rank="0", batch="1-8", le="0.004"}
        values: 0+5x840 4200x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="c", ep_rank="0", batch="1-8", le="0.008"}
        values: 0+5x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="c", ep_rank="0", batch="1-8", le="+Inf"}
        values: 0+5x1080
      - series: ep_plugin_layer_duration_seconds_count{ep_group="d", ep_rank="0", batch="1-8"}
        values: _x660 0+500x420
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="d", ep_rank="0", batch="1-8", le="0.0005"}
        values: 0x1080
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="d", ep_rank="0", batch="1-8", le="0.001"}
        values: _x660 0+500x180 90480+480x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="d", ep_rank="0", batch="1-8", le="0.004"}
        values: _x660 0+500x180 90480+480x239
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="d", ep_rank="0", batch="1-8", le="0.008"}
        values: _x660 0+500x420
      - series: ep_plugin_layer_duration_seconds_bucket{ep_group="d", ep_rank="0", batch="1-8", le="+Inf"}
        values: _x660 0+500x420
    promql_expr_test:
      - expr: max_over_time(ALERTS[90m])
        eval_time: 90m
        exp_samples: []

  - name: imbalance fires though the layers cancel out; not when mild (b), or at tiny traffic (c)
    interval: 5s
    input_series:
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="0", batch="1-8"}
        values: 0+500x240
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="0", layer="0"}
        values: 0+900x240
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="0", layer="1"}
        values: 0+100x240
      - series: ep_plugin_layer_duration_seconds_count{ep_group="a", ep_rank="1", batch="1-8"}
        values: 0+500x240
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="1", layer="0"}
        values: 0+100x240
      - series: ep_plugin_expert_tokens_total{ep_group="a", ep_rank="1", layer="1"}
        values: 0+900x240
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="0", batch="1-8"}
        values: 0+500x240
      - series: ep_plugin_expert_tokens_total{ep_group="b", ep_rank="0", layer="0"}
        values: 0+600x240
      - series: ep_plugin_layer_duration_seconds_count{ep_group="b", ep_rank="1", batch="1-8"}
        values: 0+500x240
      - series: ep_plugin_expert_tokens_total{ep_group="b", ep_rank="1", layer="0"}
        values: 0+400x240
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="0", batch="1-8"}
        values: 0+5x240
      - series: ep_plugin_expert_tokens_total{ep_group="c", ep_rank="0", layer="0"}
        values: 0+20x240
      - series: ep_plugin_layer_duration_seconds_count{ep_group="c", ep_rank="1", batch="1-8"}
        values: 0+5x240
      - series: ep_plugin_expert_tokens_total{ep_group="c", ep_rank="1", layer="0"}
        values: 0+0x240
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginImbalance", alertstate="firing", severity="info", ep_group="a"}
            value: 1
      - expr: round(100 * ep_group:ep_plugin_imbalance:ratio5m)
        eval_time: 20m
        exp_samples:
          - labels: '{ep_group="a"}'
            value: 100
          - labels: '{ep_group="b"}'
            value: 120
          - labels: '{ep_group="c"}'
            value: 200

  - name: a missed profile fires once for all ranks
    interval: 5s
    input_series:
      - series: ep_plugin_profile_status{ep_group="a", ep_rank="0", profile="mine", family="ll", outcome="hit"}
        values: 1x24
      - series: ep_plugin_profile_status{ep_group="a", ep_rank="0", profile="mine", family="ht", outcome="miss", differing="capacity"}
        values: 1x24
      - series: ep_plugin_profile_status{ep_group="a", ep_rank="1", profile="mine", family="ht", outcome="miss", differing="capacity"}
        values: 1x24
      - series: ep_plugin_profile_status{ep_group="b", ep_rank="0", profile="mine", family="ht", outcome="measured"}
        values: 1x24
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginProfileMissed", alertstate="firing", severity="warning", ep_group="a", profile="mine", family="ht", differing="capacity"}
            value: 1

  - name: vLLM without the plugin fires, also with no stats (d); not its neighbour (b), nor a control (c)
    interval: 5s
    input_series:
      - series: vllm:generation_tokens_total{ep_group="a"}
        values: 0x36
      - series: vllm:generation_tokens_total{ep_group="b", instance="head"}
        values: 0x36
      - series: ep_plugin_info{ep_group="b", ep_rank="0", instance="headless", ranks="1"}
        values: 1x36
      - series: vllm:generation_tokens_total{ep_group="c", ep_plugin="off"}
        values: 0x36
      - series: http_request_duration_highr_seconds_count{ep_group="d"}
        values: 0x36
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginNotLoaded", alertstate="firing", severity="warning", ep_group="a"}
            value: 1
          - labels: ALERTS{alertname="EpPluginNotLoaded", alertstate="firing", severity="warning", ep_group="d"}
            value: 1

  - name: ranks are miscounted with a host left out (a) or scraped twice (b); not on two hosts (c)
    interval: 5s
    input_series:
      - series: ep_plugin_info{ep_group="a", ep_rank="0", instance="head", ranks="2"}
        values: 1x132
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="a", ep_rank="0", instance="head"}
        values: 0+5x132
      - series: ep_plugin_info{ep_group="b", ep_rank="0", instance="head:8000", ranks="1"}
        values: 1x132
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="b", ep_rank="0", instance="head:8000"}
        values: 0+5x132
      - series: ep_plugin_info{ep_group="b", ep_rank="0", instance="head:9400", ranks="1"}
        values: 1x132
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="b", ep_rank="0", instance="head:9400"}
        values: 0+5x132
      - series: ep_plugin_info{ep_group="c", ep_rank="0", instance="head", ranks="2"}
        values: 1x132
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="c", ep_rank="0", instance="head"}
        values: 0+5x132
      - series: ep_plugin_info{ep_group="c", ep_rank="1", instance="headless", ranks="2"}
        values: 1x132
      - series: ep_plugin_last_export_timestamp_seconds{ep_group="c", ep_rank="1", instance="headless"}
        values: 0+5x132
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginRanksMiscounted", alertstate="firing", severity="warning", ep_group="a", ranks="2"}
            value: 1
          - labels: ALERTS{alertname="EpPluginRanksMiscounted", alertstate="firing", severity="warning", ep_group="b", ranks="1"}
            value: 1

  - name: a target that stays down fires, and a control does not
    interval: 5s
    input_series:
      - series: up{ep_group="a", instance="head"}
        values: 1x192
      - series: up{ep_group="a", instance="headless"}
        values: 0x192
      - series: up{ep_group="b", instance="control", ep_plugin="off"}
        values: 0x192
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: ALERTS{alertname="EpPluginTargetDown", alertstate="firing", severity="critical", ep_group="a", instance="headless"}
            value: 1
