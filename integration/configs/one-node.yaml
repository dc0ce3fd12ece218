# DeepSeek-R1 on one host with 8 GPUs that have FP8 and 141 GB or more, such as H200 or MI300X:
#
#   vllm serve /models/DeepSeek-R1 --config one-node.yaml
#
# No such host has run this file.

data-parallel-size: 8
enable-expert-parallel: true
max-model-len: 32768
# The transport's buffers grow with this: 0.7 GB on each GPU here.
max-num-batched-tokens: 4096

additional-config:
  ep_plugin:
    # Named, so that GPUs which cannot map each other stop the load. `auto` would go on, slowly.
    transport: peer
