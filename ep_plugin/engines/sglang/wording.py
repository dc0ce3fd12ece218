"""SGLang's names for the settings that the plugin's messages mention."""

from ep_plugin.wording import Wording

SGLANG = Wording(
    engine="SGLang",
    capacity="--chunked-prefill-size",
    rank_capacity="--chunked-prefill-size, divided by the TP size",
    raise_capacity="raise it (--chunked-prefill-size in SGLang)",
    bfloat16="--dtype bfloat16",
    linear_placement="--init-expert-location trivial",
    dispatching="--attn-dp-size, and an --ep-size equal to --tp-size",
    no_graphs="--disable-decode-cuda-graph and --disable-prefill-cuda-graph",
    turn_off="unset EP_PLUGIN",
)
