# DeepSeek-R1 on 2 x 8 MI308X: the host with the API and ranks 0 to 7. HEAD is its address.
#
#   export VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0
#   export MORI_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0
#   vllm serve /models/DeepSeek-R1 --config mi308x-head.yaml --data-parallel-address $HEAD
#
# No AMD GPU has run this file. Make any change in mi308x-headless.yaml too.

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
