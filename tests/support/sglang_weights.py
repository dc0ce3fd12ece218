"""One MoE block's tensors as a checkpoint has them, and what they compute in float64."""

import torch
import torch.nn.functional as F

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


class Checkpoint:
    """Only the routed experts are quantized, as SGLang's FP8 linear layers need its kernels."""

    def __init__(self, config, format, seed):
        self._config, self._random = config, torch.Generator().manual_seed(seed)
        self.tensors, self._exact = {}, {}
        hidden, inner, count = (
            config.hidden_size,
            config.moe_intermediate_size,
            config.n_routed_experts,
        )
        self._bf16("gate", count, hidden)
        self.tensors["gate.e_score_correction_bias"] = torch.zeros(count)
        for expert in ["shared_experts", *(f"experts.{index}" for index in range(count))]:
            write = self._bf16 if expert == "shared_experts" else getattr(self, f"_{format}")
            write(f"{expert}.gate_proj", inner, hidden)
            write(f"{expert}.up_proj", inner, hidden)
            write(f"{expert}.down_proj", hidden, inner)

    def block(self, x, ids, weights):
        """With the router's choice, whose weights are brought to DeepSeek's sum."""
        x, weights = x.double(), weights.double()
        weights = weights / weights.sum(1, keepdim=True) * self._config.routed_scaling_factor
        out = self._expert("shared_experts", x)
        for expert in ids.unique().tolist():
            share = (weights * (ids == expert)).sum(1, keepdim=True)
            out += share * self._expert(f"experts.{expert}", x)
        return out

    def _expert(self, name, x):
        gate, up, down = (self._exact[f"{name}.{part}_proj"] for part in ("gate", "up", "down"))
        gate, up = x @ gate.T, x @ up.T
        if limit := getattr(self._config, "swiglu_limit", None):
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (F.silu(gate) * up) @ down.T

    def _bf16(self, name, rows, cols):
        values = (torch.randn((rows, cols), generator=self._random) / cols**0.5).bfloat16()
        self.tensors[f"{name}.weight"], self._exact[name] = values, values.double()

    def _fp8(self, name, rows, cols):
        codes = (torch.randn((rows, cols), generator=self._random) * 64).to(torch.float8_e4m3fn)
        scales = 0.5 + torch.rand((rows // 128, cols // 128), generator=self._random)
        scales /= 64 * cols**0.5
        self.tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        self._exact[name] = codes.double() * scales.double().kron(torch.ones(128, 128))

    def _mxfp4(self, name, rows, cols):
        codes = torch.randint(16, (rows, cols), generator=self._random, dtype=torch.uint8)
        powers = torch.randint(-7, -4, (rows, cols // 32), generator=self._random)
        self.tensors |= {
            f"{name}.weight": (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8),
            f"{name}.weight_scale_inv": (127 + powers).byte().view(torch.float8_e8m0fnu),
        }
        self._exact[name] = _E2M1[codes.int()] * (2.0**powers).repeat_interleave(32, 1)
