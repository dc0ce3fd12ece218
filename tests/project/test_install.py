"""Each way of installing, by plain pip into a new environment, used from outside the checkout."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.toolchains import NOWHERE, ROOT, need_hip, need_image_python, need_nvcc, run

pytestmark = pytest.mark.build

# As in a ROCm container: builds that PyPI does not have, and whose own pins do not hold.
CONTAINER = {"torch": "2.11.0a0+git1a2b3c", "triton": "3.6.0+rocm7.1", "vllm": "0.35.0+rocm710"}
CONTAINER |= {"amd_mori": "1.2.4+git1a2b3c"}

USE = """
import json, sys
from importlib import import_module, metadata, util
import torch, ep_plugin
from ep_plugin.tuning.table import load_table

ones = ep_plugin.ExpertMatrix(torch.ones(2, 4, 4))
ids, weights = torch.tensor([[1, -1]]), torch.tensor([[0.5, 9.0]])
out = ep_plugin.fused_moe(torch.full((1, 4), 5.0), ones, ones, ones, weights, ids)
metadata.entry_points(group="vllm.general_plugins")["ep_plugin"].load()()
load_table().transports
built = util.find_spec("ep_plugin._C") and import_module("ep_plugin._C").BACKEND
print(json.dumps([ep_plugin.__file__, out[0, 0].item(), built]))
"""

FIND_TORCH = "from importlib.util import find_spec; print(find_spec('torch').origin)"

IMPORT_ALL = """
import importlib, pkgutil, ep_plugin
OF_EXTRAS = {"plot": ["matplotlib"]}
OF_EXTRAS["gguf"] = ["gguf", "huggingface_hub", "tokenizers", "transformers"]
for module in pkgutil.walk_packages(ep_plugin.__path__, "ep_plugin."):
    if not module.name.startswith(("ep_plugin.engines.", "ep_plugin.__main__")):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            extra = "gguf" if module.name.startswith("ep_plugin.checkpoints.gguf.") else "plot"
            assert error.name in OF_EXTRAS[extra], error
"""


def copy_of_the_source(folder):
    skip = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=skip)


def install_and_use(folder, target, base=sys.executable, **variables):
    """The back end that was built. The environment is made from `base`, and borrows its torch."""
    python = folder / "venv/bin/python"
    run(base, "-m", "venv", folder / "venv", cwd=folder)
    (site,) = folder.glob("venv/lib/*/site-packages")
    for name, version in CONTAINER.items():
        info = site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "RECORD").touch()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "Requires-Dist: triton==3.5.0\n" * (name == "torch")
        )
    run(python, "-m", "pip", "install", target, cwd=folder, **variables)
    frozen = run(python, "-m", "pip", "list", "--format=freeze", cwd=folder).split()
    assert {f"{name}=={version}" for name, version in CONTAINER.items()} <= set(frozen)

    without_torch = run(python, "-c", "from ep_plugin import fused_moe", cwd="/", check=False)
    assert "ep-plugin needs torch 2.11 or later" in without_torch
    assert run(folder / "venv/bin/ep-plugin", "--version", cwd="/").startswith("ep-plugin 0.")
    torch = run(base, "-c", FIND_TORCH, cwd="/").strip()
    # From 2.14 on, torch finds gloo among its own entry points, which the stand-in would hide.
    shutil.rmtree(site / f"torch-{CONTAINER['torch']}.dist-info")
    (site / "torch.pth").write_text(str(Path(torch).parents[1]))
    path, value, backend = json.loads(run(python, "-c", USE, cwd="/").splitlines()[-1])
    assert Path(path).is_relative_to(site)
    assert value == pytest.approx(0.5 * 4 * 20 * 20)
    return backend


def test_a_wheel_built_from_the_source_package(tmp_path):
    need_nvcc()
    source = copy_of_the_source(tmp_path / "source")
    variables = {"EP_PLUGIN_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": "9.0a+PTX"}
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source, **variables)
    shutil.rmtree(source)
    assert install_and_use(tmp_path, next(tmp_path.glob("*.whl"))) == "cuda"


def test_a_git_url_with_the_gguf_extra_and_no_toolkit(tmp_path):
    source = copy_of_the_source(tmp_path / "source")
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the source"]):
        run(*git, *command, cwd=source)
    target = f"ep-plugin[gguf] @ git+file://localhost{source}"  # older pips want a host here
    assert install_and_use(tmp_path, target, HIPCXX=NOWHERE, CUDACXX=NOWHERE) is None
    assert list(tmp_path.glob("venv/lib/*/site-packages/gguf"))


def test_a_vendored_copy_with_the_mori_extra_on_the_python_of_the_rocm_image(tmp_path):
    need_hip()
    run("git", "init", cwd=tmp_path)
    (tmp_path / ".gitignore").write_text("third_party/\n*.json\n")
    copy_of_the_source(tmp_path / "third_party/ep-plugin")
    target, base = "./third_party/ep-plugin[mori]", need_image_python()
    assert install_and_use(tmp_path, target, base, PYTORCH_ROCM_ARCH="gfx942") == "hip"

    run(tmp_path / "venv/bin/python", "-c", IMPORT_ALL, cwd="/")
    # The command forks its ranks, which is no longer the default there.
    check = [tmp_path / "venv/bin/ep-plugin", "check", "--device=cpu", "--tokens=3", "--json"]
    assert '"ok": true' in run(*check, cwd="/")
