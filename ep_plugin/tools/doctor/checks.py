"""The checks in their order, each with its usual fix."""

from ep_plugin.engines.vllm.compatibility import TESTED_SERIES
from ep_plugin.tools.doctor import deployment, gpus, recipe, software
from ep_plugin.tools.doctor.findings import Check, DoctorRequest

_INSTALL = (
    "In ep-plugin's source, run `pip install --force-reinstall --no-deps .` with this Python."
)
_DRIVER = (
    "See that `amd-smi` or `nvidia-smi` works, and that the driver is new enough for torch. A "
    "container needs `--device /dev/kfd --device /dev/dri`, or `--gpus all`."
)
_VLLM = f"Install vLLM {TESTED_SERIES}, in the build for your GPU and torch."

CHECKS = (
    Check("ep-plugin", software.plugin, _INSTALL),
    Check(
        "torch",
        software.torch,
        "Install torch 2.11 or later in the build that fits your GPU, or vLLM, which brings one.",
    ),
    Check("GPUs", gpus.devices, _DRIVER, needs=("torch",)),
    Check("triton", software.triton, "Install the triton that torch asks for, 3.6 or later."),
    Check("extension", gpus.extension, _INSTALL, needs=("GPUs",)),
    Check("kernels", gpus.kernels, f"{_DRIVER} {_INSTALL}", needs=("extension",)),
    Check(
        "experts",
        gpus.experts,
        "Triton needs a C compiler, Python's headers and a TRITON_CACHE_DIR that it can write to. "
        "If it has those, install the triton that torch asks for.",
        needs=("kernels", "triton"),
    ),
    Check(
        "peer access",
        gpus.peer_access,
        "Serve on GPUs that `amd-smi topology` or `nvidia-smi topo -p2p r` shows as linked. Over "
        "PCIe, look at the ACS, IOMMU and large BAR settings.",
        needs=("GPUs",),
    ),
    Check(
        "MORI",
        deployment.mori,
        'Install the `mori` extra again, or serve with "transport": "collective".',
        needs=("GPUs",),
    ),
    Check("model", deployment.model, _INSTALL, needs=("torch",)),
    Check("plan", deployment.plan, _INSTALL, needs=("torch",)),
    Check(
        "buffers",
        deployment.buffers,
        "Lower vLLM's --max-num-batched-tokens, which sets the capacity.",
        needs=("plan",),
    ),
    Check("entry point", software.entry_point, _INSTALL),
    Check("vLLM", software.vllm, _VLLM, needs=("torch",)),
    Check(
        "vLLM device",
        software.vllm_device,
        f"See that torch finds the GPU. {_VLLM} To check a command for another host, give --gpu.",
        needs=("vLLM", "GPUs"),
    ),
    Check(
        "vLLM seam",
        software.vllm_interface,
        f"{_VLLM} If the error is another plugin's, leave that out of VLLM_PLUGINS.",
        needs=("vLLM", "entry point"),
    ),
)

_COMMAND = Check(
    "command",
    recipe.check_command,
    "See that vLLM starts with this command, without the ep_plugin flag.",
    needs=("vLLM", "vLLM device"),
)
_ANSWERED_BY_A_COMMAND = ("MORI", "model", "plan", "buffers")
_OF_THIS_HOSTS_GPUS = ("GPUs", "extension", "kernels", "experts", "peer access", "vLLM device")


def checks_for(request: DoctorRequest) -> tuple[Check, ...]:
    if request.command is None:
        return CHECKS
    left_out = _ANSWERED_BY_A_COMMAND + (_OF_THIS_HOSTS_GPUS if request.other_gpu else ())
    return *(check for check in CHECKS if check.name not in left_out), _COMMAND
