"""Starts SGLang, which has a Python of its own: as a server, or as bare ranks."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from integration.demo import tiny_v4
from integration.demo.server import Server, free_port
from support.toolchains import ROOT

_ON_DEVICE = {
    "cpu": ["--device=cpu", "--attention-backend=torch_native", "--disable-overlap-schedule"],
    "cuda": [
        "--attention-backend=triton",
        "--disable-custom-all-reduce",
        "--cuda-graph-backend-prefill=disabled",
    ],
}
_SMALL = ["--host=127.0.0.1", "--grammar-backend=none", "--max-total-tokens=2048"]

_V3 = dict(
    architectures=["DeepseekV3ForCausalLM"], model_type="deepseek_v3", dtype="bfloat16",
    vocab_size=256, hidden_size=512, moe_intermediate_size=256, num_hidden_layers=2,
    first_k_dense_replace=1, num_attention_heads=16, num_key_value_heads=16, hidden_act="silu",
    n_routed_experts=16, n_shared_experts=1, num_experts_per_tok=4, n_group=4, topk_group=2,
    topk_method="noaux_tc", scoring_func="sigmoid", norm_topk_prob=True, routed_scaling_factor=2.5,
    max_position_embeddings=2048,
)  # fmt: skip
_FP8 = dict(
    quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128],
    ignored_layers=["model.layers.1.mlp.shared_experts"],
)  # fmt: skip
# With a limit that many activations reach.
_V4 = tiny_v4.CONFIG | dict(
    hidden_size=512, n_routed_experts=16, swiglu_limit=1.0, hidden_act="silu", n_group=1,
    topk_group=1, index_head_dim=128, index_n_heads=64, index_topk=512,
)  # fmt: skip
_CONFIGS = {
    "bf16": _V3,
    "fp8": _V3 | {"quantization_config": _FP8},
    "mxfp4": _V4 | {"quantization_config": _FP8 | {"routed_experts_quant_method": "mxfp4"}},
}


def need_sglang():
    hint = "no SGLang; integration/toolchains/sglang.sh installs one"
    return Path(os.environ.get("EP_PLUGIN_TEST_SGLANG_PYTHON") or pytest.skip(hint))


def environment(device, setting=None):
    paths = [ROOT / "tests", os.environ.get("PYTHONPATH", "")]
    variables = os.environ | dict(
        PYTHONPATH=os.pathsep.join(filter(None, map(str, paths))), HF_HUB_OFFLINE="1",
        SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1",
        NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0",
        TRITON_INTERPRET="0", OMP_NUM_THREADS="1",
    )  # fmt: skip
    if device == "cpu":
        variables |= dict(SGLANG_USE_CPU_ENGINE="1", CUDA_VISIBLE_DEVICES="-1")
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0|0|0"  # which it reads, and does not apply
    variables.pop("EP_PLUGIN", None)
    return variables if setting is None else variables | {"EP_PLUGIN": setting}


def case(flags="", format="bf16", setting="1", steps=None, change=None, device="cpu", **config):
    """Each step is the DP ranks' token counts. `change` is one of in_sglang.CHANGES."""
    sizes = dict(flag.split("=") for flag in flags.split() if "-size=" in flag)
    tp, pp, dp = (int(sizes.get(f"--{name}-size", 1)) for name in ("tp", "pp", "attn-dp"))
    chunk = 512 if format == "mxfp4" else 64  # V4 needs whole pages of 256 on each DP rank
    arguments = [*_ON_DEVICE[device], *_SMALL, f"--chunked-prefill-size={chunk}"]
    arguments += flags.split()
    return dict(
        arguments=arguments, format=format, config=_CONFIGS[format] | config,
        variables={} if setting is None else {"EP_PLUGIN": setting}, change=change, device=device,
        ranks=tp * pp, steps=steps or [[rows] * dp for rows in (4, 1, 30)],
    )  # fmt: skip


def run_cases(cases, folder):
    """Writes each case's list of its ranks' results to results.json. The cases share a device."""
    (device,) = {each["device"] for each in cases.values()}
    given = {name: each | {"port": free_port()} for name, each in cases.items()}
    (folder / "cases.json").write_text(json.dumps(given))
    command = [need_sglang(), "-m", "support.sglang_ranks", "cases.json", "results.json"]
    with (folder / "log").open("w") as log:
        done = subprocess.run(command, cwd=folder, env=environment(device), stdout=log, stderr=log)
    assert done.returncode == 0, (folder / "log").read_text()[-4000:]


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


class SglangServer(Server):
    def complete(self, prompt, max_tokens, temperature=0, seed=None, dp_rank=None, **_):
        """With the answer in vLLM's form, which integration.demo.agreement reads."""
        sampling = dict(max_new_tokens=max_tokens, temperature=temperature, ignore_eos=True)
        body = dict(input_ids=prompt, sampling_params=sampling, routed_dp_rank=dp_rank)
        with self._post(
            "/generate", body | dict(return_logprob=True, logprob_start_len=0), {}
        ) as reply:
            found = json.load(reply)["meta_info"]
        scored, made = found["input_token_logprobs"], found["output_token_logprobs"]
        return dict(
            token_ids=[token for _, token, _ in made],
            logprobs={"token_logprobs": [logprob for logprob, _, _ in made]},
            prompt_logprobs=[{str(token): {"logprob": logprob}} for logprob, token, _ in scored],
        )


@contextmanager
def serve(model, flags, log, setting=None, device="cpu"):
    port = free_port()
    command = [need_sglang(), "-m", "sglang.launch_server", f"--model-path={model}"]
    command += [f"--port={port}", *_ON_DEVICE[device], *_SMALL, "--skip-server-warmup"]
    command += ["--served-model-name=tiny", "--random-seed=0", "--enable-metrics", *flags.split()]
    variables = environment(device, setting) | {"TMPDIR": str(log.parent)}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield SglangServer(port, process, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group started above
        process.wait()
