"""The packages: their versions, whether they import, and whether vLLM takes the plugin."""

import os
import platform
import re
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import ep_plugin
from ep_plugin.engines.vllm.compatibility import SEAM
from ep_plugin.options import KEY
from ep_plugin.tools.doctor.findings import Check, DoctorRequest, Facts, Findings
from ep_plugin.tuning.environment import rocm_version
from ep_plugin.version import installed_version

OLDEST_TORCH, OLDEST_TRITON = (2, 11), (3, 6)
ENTRY_GROUP, ENTRY_POINT = "vllm.general_plugins", "ep_plugin.engines.vllm:register"


def plugin(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    facts.versions |= {"ep-plugin": installed_version(), "python": platform.python_version()}
    folder = Path(ep_plugin.__file__).parent
    yield check.ok(f"{installed_version()} in {folder}, on Python {platform.python_version()}")


def torch(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    if find_spec("torch") is None:
        yield check.failed("not installed")
        return
    module = import_module("torch")
    version = facts.versions["torch"] = str(module.__version__)
    if module.version.hip:
        facts.versions["hip"] = module.version.hip
        build = f"HIP {module.version.hip}"
        if rocm := rocm_version():
            facts.versions["rocm"] = rocm
            build += f" (ROCm {rocm} is installed)"
    elif module.version.cuda:
        facts.versions["cuda"] = module.version.cuda
        build = f"CUDA {module.version.cuda}"
    else:
        build = "the CPU"
    if _series(version) < OLDEST_TORCH:
        yield check.failed(f"{version} is too old")
    else:
        yield check.ok(f"{version}, built for {build}")


def triton(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    if find_spec("triton") is None:
        yield check.failed("not installed") if facts.gpus else check.ok("none; only a GPU needs it")
        return
    version = facts.versions["triton"] = str(import_module("triton").__version__)
    if facts.gpus and _series(version) < OLDEST_TRITON:
        yield check.warning(f"{version} is older than any that was tested")
    else:
        yield check.ok(version)


def entry_point(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    """vLLM says nothing of a plugin that it does not find, and serves with its own kernels."""
    entries = metadata.entry_points(group=ENTRY_GROUP, name=KEY)
    allowed = os.environ.get("VLLM_PLUGINS")
    if ENTRY_POINT not in (entry.value for entry in entries):
        yield check.failed(f"no {KEY} in {ENTRY_GROUP}, so vLLM would ignore the flag")
    elif allowed is not None and KEY not in allowed.split(","):
        names = [*filter(None, (name.strip() for name in allowed.split(","))), KEY]
        yield check.failed(
            f"VLLM_PLUGINS={allowed!r} leaves {KEY} out, so vLLM would ignore the flag",
            f"Unset it, or set VLLM_PLUGINS={','.join(dict.fromkeys(names))}.",
        )
    else:
        how = "is not set" if allowed is None else "allows it"
        yield check.ok(f"{KEY} is in {ENTRY_GROUP}, and VLLM_PLUGINS {how}")


def vllm(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    if find_spec("vllm") is None:
        yield check.failed("not installed")
        return
    version = facts.versions["vllm"] = SEAM.version
    if SEAM.standing == "tested":
        yield check.ok(f"{version}, of a tested series")
    elif SEAM.standing == "untested":
        rule = "It loads if its interface is unchanged and the self-check passes"
        yield check.warning(f"{SEAM.untested}. {rule}")
    elif request.allow_untested:
        yield check.warning(SEAM.untested)
    else:
        flag = 'Or serve with "allow_untested": true, if this passes with --allow-untested.'
        yield check.failed(SEAM.untested, f"{check.fix} {flag}")


def vllm_device(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    from ep_plugin.engines.vllm import trial

    device = trial.device_type()
    if device == "cpu" and facts.gpus:
        yield check.warning("vLLM would serve on the CPU, although there is a GPU")
    elif device == "cpu" or (device == "cuda" and facts.gpus):
        yield check.ok(f"vLLM would serve on {'the CPU' if device == 'cpu' else 'GPUs'}")
    elif device in ("", "cuda"):
        yield check.failed("vLLM has no device to serve on")
    else:
        yield check.failed(f"vLLM would serve on {device}", "Use a CUDA or ROCm GPU.")


def vllm_interface(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    from ep_plugin.engines.vllm import trial

    trial.attach()
    yield check.ok("vLLM loads the plugin, and has the interface that it attaches to")


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
