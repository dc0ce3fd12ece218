"""vLLM's names for the settings that the plugin's messages mention."""

from ep_plugin.wording import Wording

VLLM = Wording(
    engine="vLLM",
    capacity="--max-num-batched-tokens",
    rank_capacity="--max-num-batched-tokens, divided by the TP size",
    raise_capacity="raise it (--max-num-batched-tokens in vLLM)",
    install="use vLLM's ROCm image, which has",
    bfloat16="--dtype bfloat16",
    linear_placement="--expert-placement-strategy linear",
    dispatching="data parallelism and --enable-expert-parallel",
    no_graphs="--enforce-eager",
    turn_off="leave the ep_plugin flag out",
)
