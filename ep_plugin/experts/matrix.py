"""One weight matrix of every expert, in one of the supported formats."""

from typing import Self

import torch
from torch import Tensor

from ep_plugin import formats
from ep_plugin.abi import MAX_LOCAL_EXPERTS
from ep_plugin.formats import GgufFormat, WeightFormat
from ep_plugin.formats.base import show
from ep_plugin.ops import extension, wgmma
from ep_plugin.ops.device import describe


class ExpertMatrix:
    """Weights [experts, rows, cols], which multiply vectors of length cols.

    `format` names one of ep_plugin.formats, which says what `data` and `scales` must be. They are
    used in place, so later changes to them are seen, unless the format repacks them as GGUF's do,
    or the weights of a row or the scales of an expert are not contiguous. The scales of INT4 and
    NVFP4 are repacked, together with `zero_points` or `global_scales`.
    """

    data: Tensor
    scales: Tensor | None
    sources: tuple[Tensor, ...] = ()  # the given tensors that autograd may ask about

    def __init__(
        self,
        data: Tensor,
        format: str | WeightFormat = "dense",
        scales: Tensor | None = None,
        *,
        zero_points: Tensor | None = None,
        global_scales: Tensor | None = None,
    ) -> None:
        kind = format if isinstance(format, WeightFormat) else formats.find(format)
        self.weight_format, format = kind, kind.name
        _check_data(data, kind)
        self._describe(data, data.shape[1], kind.cols(data.shape[2]))
        named = {"zero_points": zero_points, "global_scales": global_scales}
        extras = {name: tensor for name, tensor in named.items() if tensor is not None}
        for name in extras.keys() - kind.extras:
            raise ValueError(f"{format} data has no {name}; leave them out, or name the format")
        checked = kind.checked_scales(scales, self.shape, data, extras)
        self.data, self.scales = kind.pack(data, checked, self.device_info)
        # A tensor that was copied is let go, unless it requires a gradient.
        self.sources = tuple(
            given
            for given, used in ((data, self.data), (scales, self.scales))
            if given is not None and (given is used or given.requires_grad)
        )
        self._hold(self.data, self.scales)

    @classmethod
    def from_packed(cls, data: Tensor, format: str, rows: int, cols: int) -> Self:
        """Uses, in place, the `data` of a GGUF matrix that this release has built."""
        kind = formats.find(format)
        if not isinstance(kind, GgufFormat):
            raise ValueError(f"only GGUF formats are packed; use ExpertMatrix(data, {format!r})")
        _check_data(data, kind)
        if cols % kind.unit[0]:
            raise ValueError(
                f"{format} rows are whole blocks of {kind.unit[0]}, and cols is {cols}"
            )
        kind.layout.check(data, format, rows, cols)
        matrix = cls.__new__(cls)
        matrix.weight_format = kind
        matrix._describe(data, rows, cols)
        matrix._hold(data, None)
        return matrix

    def _hold(self, data: Tensor, scales: Tensor | None) -> None:
        self.data, self.scales = data.detach(), None if scales is None else scales.detach()
        # Found now, because torch.compile cannot trace the addresses that it depends on.
        self.is_aligned = wgmma.is_aligned(data, self.format, scales)
        self.wgmma_variant = wgmma.variant(self.format, scales)

    def _describe(self, data: Tensor, rows: int, cols: int) -> None:
        self.format = self.weight_format.name
        self.num_experts, self.rows, self.cols = data.shape[0], rows, cols
        self.device_info = describe(data.device)
        if problem := self.weight_format.why_not(self.device_info):
            raise ValueError(f"{problem}. Use BF16 weights.")
        self.weight_format.prepare(data)
        if data.is_cuda:
            extension.load()

    @property
    def shape(self) -> list[int]:
        return [self.num_experts, self.rows, self.cols]

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights as FP32 [rows, cols]."""
        scales = None if self.scales is None else self.scales[expert]
        return self.weight_format.dequantize(self.data[expert], scales, self.rows, self.cols)

    def round_activations(self, x: Tensor) -> Tensor:
        return self.weight_format.round_activations(x, self.data)

    @property
    def input_encoding(self) -> torch.dtype | None:
        """The FP8 that the kernels quantize this matrix's input to, if they do."""
        return self.data.dtype if self.weight_format.activations == "fp8" else None

    def __repr__(self) -> str:
        return f"ExpertMatrix({self.format}, {self.data.dtype} {self.shape} on {self.data.device})"


def _check_data(data: object, kind: WeightFormat) -> None:
    if not isinstance(data, Tensor) or data.ndim != 3 or 0 in data.shape:
        last = "cols" if kind.unit == (1, 1) else "row_bytes"
        raise ValueError(f"data must be [experts, rows, {last}], none zero, not {show(data)}")
    if data.dtype not in kind.torch_dtypes:
        wanted, hint = " or ".join(map(str, kind.torch_dtypes)), kind.dtype_hint(data.dtype)
        raise ValueError(f"{kind.name} data must be {wanted}, not {data.dtype}{hint}")
    if data.shape[0] > MAX_LOCAL_EXPERTS:
        raise ValueError(
            f"data has {len(data)} experts; split it, as a matrix holds at most {MAX_LOCAL_EXPERTS}"
        )
