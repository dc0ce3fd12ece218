"""EPLB on vLLM's CPU build, which refuses it, and a witness of the experts that a server moves."""

import os
from importlib import import_module

import torch


def allow_on_cpu():
    """Stands in for what needs a GPU: the router's Triton kernel, streams and events. The state,
    the policy, the background thread and the moving of weights are vLLM's own."""
    if torch.cuda.is_available():
        return
    shm = import_module("vllm.v1.worker.cpu.shm")  # the CPU worker's own stand-ins
    from vllm.model_executor.layers.fused_moe.router import base_router

    pass_the_platform_check()
    base_router.eplb_map_to_physical_and_record = _map_and_record
    shm._EventPlaceholder.elapsed_time = lambda self, other: 0.0
    torch.accelerator.set_device_index = lambda index: None


def _map_and_record(
    topk_ids,
    expert_load_view,
    logical_to_physical_map,
    logical_replica_count,
    record_enabled,
    num_unpadded_tokens,
):
    tokens, logical = torch.arange(len(topk_ids))[:, None], topk_ids.long().clamp(min=0)
    replica = (tokens * 2654435769 & 0xFFFFFFFF) % logical_replica_count[logical]
    physical = logical_to_physical_map[logical, replica].where(topk_ids >= 0, -1)
    counted = physical[(physical >= 0) & (tokens < num_unpadded_tokens) & record_enabled]
    expert_load_view += counted.bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


def install(folder, monkeypatch):
    """Makes pass_the_platform_check() a plugin of the servers that this test starts."""
    package = folder / "eplb_on_cpu-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: eplb-on-cpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\neplb_on_cpu = {__name__}:pass_the_platform_check\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def pass_the_platform_check():
    from vllm.config import VllmConfig
    from vllm.platforms.interface import Platform

    Platform.supports_eplb = classmethod(lambda cls: True)
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda self: []


def _attach_to(runner):
    """The CPU's model runner knows no EPLB. This drives it from the calls that the GPU's does."""
    from vllm.v1.worker.gpu.eplb_utils import EPLBController, step_eplb_after

    kind, controller = type(runner), EPLBController(runner.parallel_config, runner.device)
    load, execute = kind.load_model, kind.execute_model

    def load_model(self, *args, **kwargs):
        controller.prepare_load()
        controller.state.device_index = 0  # its thread insists on one
        load(self, *args, **kwargs)
        controller.maybe_start_async_loop(
            controller.maybe_register_model(self.model, self.model_config)
        )

    def execute_model(self, scheduled, *args, **kwargs):
        controller.prepare_forward(self.model_config, scheduled.total_num_scheduled_tokens)
        return execute(self, scheduled, *args, **kwargs)

    runner.eplb = controller
    kind.load_model, kind.execute_model = load_model, execute_model
    kind.sample_tokens = step_eplb_after()(kind.sample_tokens)
    kind._dummy_run = step_eplb_after(is_dummy=True)(kind._dummy_run)


class Witness:
    """--worker-extension-cls support.eplb.Witness logs each layer's arrivals from other ranks. It
    does not wait for the device, which could hide a race."""

    def init_worker_extension(self):
        from vllm.distributed.eplb import eplb_state, rebalance_execute

        move = rebalance_execute.move_from_buffer

        def logged(**given):
            move(**given)
            count = given["transfer_metadata"].recv_count
            print(f"witness: rank {given['ep_rank']} received {count} experts", flush=True)

        rebalance_execute.move_from_buffer = eplb_state.move_from_buffer = logged
        if not torch.cuda.is_available():
            allow_on_cpu()
            _attach_to(self.model_runner)
