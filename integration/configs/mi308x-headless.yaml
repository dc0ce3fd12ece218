# The second host of mi308x-head.yaml, with ranks 8 to 15. With the same model and variables:
#
#   vllm serve /models/DeepSeek-R1 --config mi308x-headless.yaml --data-parallel-address $HEAD
#
# No AMD GPU has run this file.

headless: true
data-parallel-start-rank: 8

data-parallel-size: 16
data-parallel-size-local: 8
data-parallel-rpc-port: 13345
enable-expert-parallel: true
max-model-len: 32768
# This must be among the profile's capacities: 1024, 4096, 8192 or 16384, say.
max-num-batched-tokens: 8192

additional-config:
  ep_plugin:
    profile: mi308x-thor2-ep16
    # So that a miss, or a host that cannot use MORI, stops the load.
    require_profile: true
    # This host has no /metrics of vLLM's. The port has no password, so it listens on loopback.
    # For a Prometheus on another host, give the one address of this host that it reaches, as in
    # port: "10.0.0.2:9400".
    metrics:
      port: 9400
