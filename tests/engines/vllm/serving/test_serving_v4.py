"""Real `vllm serve` of a tiny DeepSeek V4, and of V3.2 and V4 as GGUF, against transformers."""

from importlib.util import find_spec

import pytest
from support import serving

from integration.demo.agreement import PROMPT_LENGTHS, measure_agreement
from integration.demo.server import plugin_flag, serve

pytestmark = [pytest.mark.vllm, pytest.mark.serve, pytest.mark.gpu]

ARGUMENTS = ["--kv-cache-dtype=fp8", "--block-size=256", "--tokenizer-mode=hf"]
ARGUMENTS += ["--cudagraph-capture-sizes", "1", "16"]  # DeepGEMM compiles for each
WITHOUT_TILELANG = [
    "--worker-cls=support.v4_streams.Worker",
    '--kernel-config={"enable_jit_warmup": false, "enable_cutedsl_warmup": false}',
]
WITHOUT_CUTE = "--worker-extension-cls=support.no_cute.Extension"
DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "1", "VLLM_DEEP_GEMM_WARMUP": "skip"}  # V4's attention needs it


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("name", "format"), [("flash", "mxfp4"), ("base", "fp8_block")])
def test_v4_is_as_close_to_transformers_as_stock_vllm_is(tiny_v4, tmp_path, name, format):
    arguments = ARGUMENTS + ([] if find_spec("tilelang") else WITHOUT_TILELANG)

    def start(label, flag):
        environment = serving.environment(tmp_path / label) | DEEP_GEMM
        environment["DG_JIT_CACHE_DIR"] = str(tmp_path / "deep_gemm")
        return serve(tiny_v4(name), arguments + flag, tmp_path / f"{label}.log", environment, False)

    with start("stock", []) as stock, start("ours", plugin_flag(experts="plugin")) as ours:
        gaps = {}
        for label, server in (("ours", ours), ("stock", stock)):
            server.wait_until_ready()
            gaps[label] = measure_agreement(server, tiny_v4(f"{name}-dequantized"))
            print(label, gaps[label])
        scrape = ours.get("/metrics")
    assert f"experts=plugin ({format}," in ours.log.read_text() and "ep_plugin_" in scrape
    assert "ep-plugin:" not in stock.log.read_text()
    # Unrelated log-probabilities would be about 1 apart, and then stock would be no yardstick.
    assert all(stage.median < 0.25 for stage in gaps["stock"].values())
    assert not serving.disagreements(gaps["ours"], gaps["stock"], fp8=True)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "long", "cache"), [("deepseek32", [1200] * 4, "auto"), ("deepseek4", [2600], "fp8")]
)
def test_a_sparse_gguf_agrees_with_transformers(tiny_gguf, tmp_path, name, long, cache):
    """In a long prompt the indexer has more entries than it may choose."""
    arguments = [
        "--cudagraph-capture-sizes",
        "1",
        "16",
        f"--kv-cache-dtype={cache}",
        *plugin_flag(),
    ]
    arguments += [f"--max-model-len={max(long) + 100}", "--kv-cache-memory-bytes=2G"]
    arguments += [] if find_spec("tilelang") else WITHOUT_TILELANG
    arguments += [] if find_spec("cutlass") else [WITHOUT_CUTE]
    folder, environment = tiny_gguf(name), serving.environment(tmp_path) | DEEP_GEMM
    with serve(folder / "model.gguf", arguments, tmp_path / "log", environment) as server:
        gaps = []
        for lengths in (PROMPT_LENGTHS, long):
            gaps += measure_agreement(server, folder / "dequantized", lengths).values()
            print(name, gaps[-2:], flush=True)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        server.post("/v1/chat/completions", chat)
    # The indexer chooses in FP8, and so differs at the margin. A wrong one gives V3.2 about 1.
    assert all(stage.median < 0.1 for stage in gaps[:2])
    assert all(stage.median < 0.25 for stage in gaps[2:])
    assert "experts=plugin (gguf " in server.log.read_text()
