"""An SGLang plugin that lets its attention in plain torch serve DeepSeek."""


def register() -> None:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
