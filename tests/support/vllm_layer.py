"""One layer from vLLM's own factory, filled by its own loader."""

from contextlib import contextmanager
from unittest import mock

import torch

from support import oracle
from support.in_vllm import route_as_given

HIDDEN, INNER, EXPERTS, TOPK, SCALING = 256, 256, 6, 2, 2.5
BF16 = torch.bfloat16
ON_GPU = torch.cuda.is_available()
ENGINE = {"experts": "engine"}


class SharedExpert(torch.nn.Module):
    """Gives `value` in all, of which a TP rank holds its part."""

    def __init__(self, value):
        super().__init__()
        self.value, self.streams = value, []

    def forward(self, x):
        self.streams.append(torch.cuda.current_stream() if x.is_cuda else FakeStreams.current)
        return torch.full_like(x, self.value)


class FakeStreams:
    """What vLLM's runner needs to use a second stream, on the CPU."""

    current = "main"

    @classmethod
    @contextmanager
    def stream(cls, stream):
        with mock.patch.object(cls, "current", stream):
            yield

    @classmethod
    @contextmanager
    def given_to_vllm(cls):
        module = "vllm.model_executor.layers.fused_moe.runner.shared_experts"
        with (
            mock.patch("vllm.envs.VLLM_DISABLE_SHARED_EXPERTS_STREAM", False),
            mock.patch.multiple("torch.cuda", Event=mock.Mock, stream=cls.stream),
            mock.patch.multiple(
                module, aux_stream=lambda: "second", current_stream=lambda: cls.current,
                current_platform=mock.Mock(is_cuda_alike=lambda: True),
            ),
        ):  # fmt: skip
            yield


class Layer:
    """A function of (x, weights, ids, tokens of each engine). Without `splits`, it is the layer
    of a model that never asks for sequence parallelism."""

    def __init__(
        self, worker, ep, checkpoint, flag, quant_config=None, shared=0.0, backend="auto", index=2,
        splits=True, **parts,
    ):  # fmt: skip
        from vllm.model_executor.layers.fused_moe import layer as factory

        self.worker, self.config = worker, worker.config(flag)
        self.config.parallel_config.enable_expert_parallel = ep
        self.config.kernel_config.moe_backend = backend
        self.config.kernel_config.enable_jit_warmup = True
        for name, part in parts.items():
            setattr(self.config, name, part or getattr(self.config, name))
        self.split = splits and self.config.parallel_config.use_sequence_parallel_moe
        self.shared = SharedExpert(shared if self.split else shared / worker.tp)
        # That refusal is for a fault in vLLM's decoder layer, and there is none here.
        allow_eager = mock.patch("ep_plugin.engines.vllm.support.check_sequence_parallelism")
        with allow_eager, worker.building(self.config):
            self.runner = factory.FusedMoEFactory(
                EXPERTS, TOPK, HIDDEN, INNER, prefix=f"model.layers.{index}.mlp.experts",
                quant_config=quant_config, shared_experts=self.shared,
                custom_routing_function=route_as_given, is_sequence_parallel=self.split,
                routed_scaling_factor=SCALING, routed_scale_mode=factory.RoutedScaleMode.OUTPUT,
            )  # fmt: skip
            list(self.runner.load_weights(checkpoint))
            self.method = self.runner.routed_experts.quant_method
            self.method.process_weights_after_loading(self.runner.routed_experts)

    @property
    def kernels(self):
        return type(self.method.moe_kernel.fused_experts).__name__

    def __call__(self, x, weights, ids, counts, is_padding=None):
        from vllm.forward_context import set_forward_context

        worker = self.worker
        routing = torch.cat([weights, ids, torch.zeros(len(x), EXPERTS - 2 * TOPK)], dim=1)
        across = torch.tensor(counts, dtype=torch.int32)
        total = counts[worker.rank // worker.tp]
        marks = None if is_padding is None else is_padding.to(worker.device)
        with set_forward_context(
            None, self.config, num_tokens=total, num_tokens_across_dp=across, is_padding=marks
        ):
            return self.runner(x.to(worker.device), routing.to(worker.device)).cpu()

    def check(self, matrices, kind, steps=([7, 2], [1, 9])):
        """With masked slots and a padding row of NaN, unless the layer is on vLLM's own path."""
        worker = self.worker
        for counts in [*steps] + [[3, 0]] * (worker.dp > 1 and not ON_GPU):
            x, weights, ids = batch_of(worker, self.split, counts[: worker.dp])
            if self.kernels == "_PluginExperts" or worker.dp > 1:
                ids[1:2, 0] = -1
            if self.runner.routed_experts.why_kept is None:
                x[2:3], ids[2:3] = torch.nan, -1
            got = self(x, weights, ids, counts[: worker.dp])
            oracle.assert_rows_close(got, SCALING * oracle.moe(x, *matrices, weights, ids), kind)


def block_fp8():
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    return Fp8Config(weight_block_size=[128, 128])


def batch_of(worker, split, counts):
    tokens = counts[worker.rank // worker.tp]
    rows, seed = (
        (-(-tokens // worker.tp), worker.rank) if split else (tokens, worker.rank // worker.tp)
    )
    return oracle.random_batch(rows, HIDDEN, EXPERTS, TOPK, BF16, seed)
