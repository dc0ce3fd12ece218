"""The slim CPU build of vLLM, on processors that offer more than it was compiled for."""

from importlib.util import find_spec

import pytest
from support.commands import finish, started

pytestmark = [
    pytest.mark.slow,
    pytest.mark.vllm,
    pytest.mark.skipif(not find_spec("slim_cpu"), reason="vLLM is not the slim CPU build"),
]

# In a process of its own, so that the processor is planted before vLLM is imported.
GATE_WITH_AMX = """
import torch

capabilities = {**torch.cpu.get_capabilities(), "amx_tile": True}
torch.cpu.get_capabilities = lambda: capabilities
assert torch.cpu._is_amx_tile_supported()

from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

torch.manual_seed(0)
gate = torch.nn.Linear(64, 16, bias=False, dtype=torch.bfloat16)
x = torch.randn(3, 64, dtype=torch.bfloat16)
expected = (x.double() @ gate.weight.double().T).bfloat16()
dispatch_cpu_unquantized_gemm(gate, remove_weight=True)
torch.testing.assert_close(gate.cpu_linear(x, gate.weight, None), expected)
"""


def test_a_bf16_gate_runs_on_a_processor_with_amx():
    with started("-c", GATE_WITH_AMX) as process:
        done = finish(process)
    assert done.status == 0, done.stderr
