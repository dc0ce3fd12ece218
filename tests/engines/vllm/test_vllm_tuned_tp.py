"""From `ep-plugin tune --tp` to the layers of real vLLM workers."""

from unittest import mock

import pytest
import torch
from support import commands, oracle, simulated_tiles
from support.in_vllm import checkpoint_of
from support.vllm_layer import BF16, EXPERTS, HIDDEN, INNER, ON_GPU, TOPK, Layer

from ep_plugin.ops.device import describe

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def capacity(worker):
    return worker.config(None).scheduler_config.max_num_batched_tokens


def loaded(worker, ep, flag):
    """The profile's lines in the log, and the tiles that the layer runs."""
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    with (
        mock.patch("ep_plugin.runtime.runtime.logger") as logger,
        mock.patch.dict("os.environ", EP_PLUGIN_HOPPER="0"),
    ):
        layer = Layer(worker, ep, checkpoint_of(matrices), flag)
    layer.check(matrices, BF16)
    lines = [str(call.args[-1]) for call in logger.log.call_args_list]
    return lines, layer.runner.routed_experts._attachment._routed.tuned


@pytest.mark.parametrize("ep", [False, True])
def test_every_rank_of_a_tp_load_takes_the_tuned_tiles(vllm_ranks, tmp_path, ep):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER}
    model = commands.small_model(
        tmp_path, n_routed_experts=EXPERTS, num_experts_per_tok=TOPK, **sizes
    )
    workers, out = vllm_ranks(2, 1), tmp_path / "tuned"
    args = (f"--model={model}", "--tp=2", f"--capacity={workers.run(capacity)[0]}", "--family=ll")
    tuned = simulated_tiles.run(
        "tune",
        *args,
        *["--ep"] * ep,
        "--tokens=8",
        f"--out={out}",
        "--experts=plugin",
        engine_us=99,
    )
    assert tuned.status == 0, tuned.stderr
    if ON_GPU:
        name, path = describe(torch.device("cuda")).names[0], out / "profile.json"
        path.write_text(path.read_text().replace('"cpu"', f'"{name}"'))
    export = ("profiles", "export", out / "profile.json", "--require-profile", "--json")
    config = commands.run(*export).document["config"]
    assert (config["tensor-parallel-size"], "enable-expert-parallel" in config) == (2, ep)
    first, second = workers.run(loaded, ep, config["additional-config"]["ep_plugin"])
    assert first[0][0].startswith("profile=hit family=ll")
    for _, (span,) in (first, second):
        assert (span.max_tokens, span.tiles.down.warps) == (8, simulated_tiles.BEST_WARPS)
