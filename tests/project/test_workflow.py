"""The GPU workflow, as far as it can be checked without its runners."""

import shutil
import sys

import pytest
from support.toolchains import ROOT, run


def test_actionlint_accepts_the_workflow():
    hint = "no actionlint; integration/toolchains/conda_tools.sh installs it"
    run(shutil.which("actionlint") or pytest.skip(hint), ".github/workflows/gpu.yml", cwd=ROOT)


def test_a_lane_without_its_gpu_fails():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--require-gpu=gfx0",
        "tests/runtime/test_options.py",
    ]
    assert "--require-gpu=gfx0, but the device is" in run(*command, cwd=ROOT, check=False)
