# Scrapes vLLM servers that run ep-plugin, and evaluates the rules beside this file.
# Needs Prometheus 2.42 or later. docs/operating.md explains it.

global:
  # A stopped rank ends the server after 30 s. With longer intervals its alert may come too late.
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: vllm
    # One target for each front end: vLLM's port or the plugin's metrics.port, never both.
    static_configs:
      - targets: ["127.0.0.1:8000"]

      # The hosts of one server, or its servers for each DP rank, share an ep_group of their own.
      # - targets: ["head:8000", "headless:9400"]
      #   labels: {ep_group: r1-a}

      # A server that is meant to run without the plugin, such as the control of a canary.
      # - targets: ["control:8000"]
      #   labels: {ep_plugin: "off"}

    relabel_configs:
      # A target without an ep_group is a group of its own. The rules see no target that lacks one.
      - source_labels: [ep_group, __address__]
        regex: ";(.+)"
        target_label: ep_group
