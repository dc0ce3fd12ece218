"""The formats' registry, and that only formats/ knows a format by its name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import ep_plugin
from ep_plugin import abi, formats
from ep_plugin.experts.backends import tiled, wgmma
from ep_plugin.formats import dense
from ep_plugin.ops import matmul, packed, records
from ep_plugin.ops import wgmma as wgmma_op

PACKAGE = Path(ep_plugin.__file__).parent


def comparisons_of_names(source):
    """The lines that compare with a format's name, match one, or look for one at a text's start."""
    for node in ast.walk(ast.parse(source)):
        parts = []
        if isinstance(node, ast.Compare):
            parts = [node.left, *node.comparators]
        elif isinstance(node, ast.MatchValue):
            parts = [node.value]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("swith"):
            parts = node.args
        texts = [n.value for part in parts for n in ast.walk(part) if isinstance(n, ast.Constant)]
        if formats.FORMATS.keys() & texts:
            yield node.lineno


def test_no_module_outside_formats_compares_a_name():
    planted = 'a == "dense"\na in ("q4_k", b)\na.startswith("mxfp4")\n{"dense": 1}[a]'
    assert list(comparisons_of_names(planted)) == [1, 2, 3]
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "formats"]
    found = [f"{path}:{line}" for path in paths for line in comparisons_of_names(path.read_text())]
    assert len(paths) > 100 and not found


def test_formats_and_back_ends_answer_without_torch():
    script = """
import sys
sys.modules["torch"] = sys.modules["vllm"] = None
from ep_plugin.engines.vllm.prediction import predict_kernels
from ep_plugin.options import Options
from ep_plugin.runtime.planning import ExpertSpec
from ep_plugin.tuning.gpus import Gpu
for format in ("fp8_block", "q4_k+q8_0"):
    spec = ExpertSpec(format, 7168, 2048, "bfloat16")
    print(predict_kernels(spec, Options(), Gpu("H200", "sm_90"), {}).no_tiles)
"""
    hopper, gguf = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "Hopper kernels" in hopper and "run in C++" in gguf


def test_the_kernels_tables_agree_with_the_formats():
    assert abi.FP8_BLOCK == packed.STEP
    assert formats.gguf_formats().keys() == packed.LAYOUTS.keys() == set(abi.GGUF_FORMATS)
    assert tiled.Tiled.formats == {*matmul.STORAGE, *records.RECORDS, *packed.LAYOUTS}
    assert tiled.Tiled.formats == formats.FORMATS.keys()
    assert wgmma.Wgmma.formats | wgmma.WgmmaGguf.formats == wgmma_op.FORMATS.keys()
    launches = [(name, row) for name, rows in wgmma.TABLE.items() for row in rows]
    kernels = {name + "_fp8" * row.rounds_to_fp8 for name, row in launches}
    kernels |= {"int4_symmetric", "int4_fp16"}
    assert kernels - {"gguf"} | packed.LAYOUTS.keys() == set(abi.WGMMA_FORMATS)
    for name, storage in matmul.STORAGE.items():
        format = formats.find(name)
        per_item, fp8 = format.unit[0] // format.unit[1], format.activations == "fp8"
        assert storage == (per_item, format.torch_scales_dtype, format.block, fp8)


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match=r"must be new.*'dense'"):
        formats.register(dense.Dense())
