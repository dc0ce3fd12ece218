"""What `doctor` and a profile's provenance know of this machine."""

import platform
from collections.abc import Sequence
from functools import partial

from ep_plugin.tools.doctor.checks import CHECKS
from ep_plugin.tools.doctor.findings import DoctorRequest, Facts
from ep_plugin.tools.doctor.runner import CheckRunner
from ep_plugin.tools.report.work import Answer, Cases, Context
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.tuning.environment import mori_version
from ep_plugin.version import version_of

MACHINE = ("ep-plugin", "torch", "GPUs", "triton", "extension", "kernels", "peer access")
ENGINE = ("torch", "GPUs", "entry point", "vLLM", "vLLM device", "vLLM seam")
_CHECK_S = 100.0  # less than the patience with a case, so that the check that hangs is named


def doctor(_: Context, case: str, names: Sequence[str]) -> Cases:
    return {case: partial(_doctor, names)}


def _doctor(names: Sequence[str]) -> Answer:
    runner = CheckRunner(DoctorRequest(PRESETS["r1"], None, 1, 8192, "auto", False), _CHECK_S)
    findings = list(runner.run([check for check in CHECKS if check.name in names]))
    notable = [finding for finding in findings if finding.status in ("failed", "warning")]
    text = "\n".join(f"{finding.check}: {finding.text}" for finding in notable)
    failed = any(finding.status == "failed" for finding in notable)
    return Answer(text, "failed" if failed else "passed", facts=runner.facts)


def versions(_: Context) -> Cases:
    return {"versions": _versions}


def _versions() -> Answer:
    from ep_plugin.tools import provenance

    found = {
        "commit": provenance.commit(),
        "linux": platform.release(),
        "driver": provenance.driver_version(),
        "vllm": version_of("vllm"),
        "sglang": version_of("sglang"),
        "aiter": version_of("amd-aiter", "aiter"),
        "mori": mori_version(),
    }
    return Answer(facts=Facts({name: version for name, version in found.items() if version}))
