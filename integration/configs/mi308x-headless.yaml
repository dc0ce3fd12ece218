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
# This and ll_max_tokens must be among the profile's capacities.
max-num-batched-tokens: 8192

additional-config:
  ep_plugin:
    transport: mori
    wire: bf16
    ll_max_tokens: 256
    profile: mi308x-thor2-ep16
    require_profile: true
    # This host has no /metrics of vLLM's. The port has no password and, as set here, is open on
    # every interface: put in the address that Prometheus reaches.
    metrics:
      port: "0.0.0.0:9400"
