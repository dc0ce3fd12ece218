"""Every file that names a release of vLLM agrees with the others."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from support.toolchains import ROOT

from ep_plugin.engines.vllm.versions import SERIES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("file", "before", "series"),
    [
        ("integration/run.sh", "newest=", SERIES[-1]),
        ("integration/containers/cuda.Dockerfile", "openai:v", SERIES[-1]),
        ("integration/containers/rocm.Dockerfile", "rocm:v", SERIES[-1]),
        (".ci/run", "older_vllm=", SERIES[0]),
    ],
)
def test_scripts_install_the_tested_releases(file, before, series):
    assert re.findall(rf"{before}(\d+\.\d+)\.\d", (ROOT / file).read_text()) == [series]


def test_the_extra_admits_just_the_tested_series():
    (requirement,) = map(Requirement, PROJECT["optional-dependencies"]["vllm"])
    every = [f"0.{minor}" for minor in range(100)]
    assert tuple(s for s in every if f"{s}.1" in requirement.specifier) == SERIES
