"""One dispatch and combine on one rank, and its comparison with what had to come out."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_plugin.reference import dequantize, quantize
from ep_plugin.tools.check.report import Case, Mismatch
from ep_plugin.tools.workloads.payload import Payload, as_integers
from ep_plugin.transports.base import Delivery, Step, Transport

ERROR_BOUND = 0.008  # two roundings to BF16
_EXACT_IN_BF16 = 256
_SIGN_AND_EXPONENT = {torch.bfloat16: -128, torch.float16: -1024}  # 0xFF80, 0xFC00
_CHUNK = 2**22  # elements


class Exchange:
    """`routes` has every rank's weights and ids, and `owners` every expert's rank.

    Nothing in run() waits for the device, and nothing in it depends on a verdict: a rank that is
    sent wrong data makes the same calls as the others.
    """

    def __init__(
        self,
        case: Case,
        rank: int,
        routes: list[tuple[Tensor, Tensor]],
        owners: Tensor,
        payload: Payload,
        salt: int,
        transport: Transport,
    ) -> None:
        self.case, self.rank = case, rank
        self.delivered, self.error = 0, 0.0
        self._transport, self._payload, self._salt = transport, payload, salt
        self._owners = F.pad(owners, (0, 1), value=-1)  # the last is that of every masked id
        device = owners.device

        def stack(tensors: tuple[Tensor, ...]) -> Tensor:
            padded = [F.pad(t, (0, 0, 0, case.tokens - len(t)), value=-1) for t in tensors]
            return torch.stack(padded).to(device)

        self._weights, self._ids = map(stack, zip(*routes, strict=True))  # [ranks, bound, topk]
        self._counts = torch.tensor([len(ids) for _, ids in routes], device=device)
        weights, ids = routes[rank]
        self.sent = len(ids)
        self._tokens = torch.arange(self.sent, device=device)
        self._inputs = self._own_rows(slice(None)), weights.to(device), ids.to(device)

    def dispatch(self, layer: int) -> None:
        self._delivery = self._transport.dispatch(*self._inputs, Step(layer, self.case.tokens))

    def work(self) -> None:
        delivery = self._delivery
        self._layout = self._check_layout(delivery)
        if self._layout is None:
            # Copied at once, as the experts would read them: what arrives later is too late.
            self._got_ids = delivery.topk_ids.clone()
            self._got_weights = delivery.topk_weights.clone()
            self._got_x = as_integers(delivery.x).clone().view(delivery.x.dtype)
            self._got_scales = None if delivery.scales is None else delivery.scales.clone()
            self._live = (self._owner_of(self._got_ids) == self.rank).any(1)
            self._run_experts(delivery.results)

    def combine(self) -> None:
        self._out: Tensor = self._transport.combine(self._delivery)

    def run(self, layer: int) -> None:
        self.dispatch(layer)
        self.work()
        self.combine()
        self._out = self._out.clone()  # the next layer may overwrite it

    def verify(self) -> Mismatch | None:
        return self._layout or self._verify_dispatch() or self._verify_combine()

    def _run_experts(self, results: Tensor) -> None:
        for rows in self._chunks(len(results)):
            scales = None if self._got_scales is None else self._got_scales[rows]
            x = self._experts_input(self._got_x[rows], scales)
            if self.case.experts == "scaled":
                x = x * (self.rank + 1)
            results[rows] = x.masked_fill(~self._live[rows, None], 0)

    def _experts_input(self, x: Tensor, scales: Tensor | None) -> Tensor:
        if scales is not None:
            x = dequantize(x, scales).to(self._transport.shape.dtype)
        if self.case.experts == "identity":
            return x
        # Small multiples of a power of two add up exactly, in any order and at any precision.
        return (as_integers(x) & _SIGN_AND_EXPONENT[x.dtype]).view(x.dtype)

    def _check_layout(self, delivery: Delivery) -> Mismatch | None:
        shape, mismatch = self._transport.shape, partial(Mismatch, self.case, "dispatch", self.rank)
        rows = min(len(delivery.x), len(self._counts) * self.case.tokens)
        sent = shape.sent
        scales = _layout(sent.scales_dtype, rows, sent.num_scales)
        for name, expected in {
            "x": _layout(sent.dtype, rows, sent.width),
            "topk_ids": _layout(torch.int32, rows, shape.topk),
            "topk_weights": _layout(torch.float32, rows, shape.topk),
            "scales": scales if shape.encoding else "None",
            "results": _layout(shape.dtype, rows, shape.hidden),
        }.items():
            tensor = getattr(delivery, name)
            got = "None" if tensor is None else _layout(tensor.dtype, *tensor.shape)
            if got != expected:
                return mismatch(None, None, "layout", None, f"{name} as {got}", expected)
        return None

    def _verify_dispatch(self) -> Mismatch | None:
        mismatch = partial(Mismatch, self.case, "dispatch", self.rank)
        size, bound = len(self._counts), self.case.tokens
        rows = self._live.nonzero().flatten()
        sources, tokens = (part[rows] for part in self._payload.read_stamps(self._got_x))
        if at := _first((sources >= size) | (tokens >= self._counts[sources % size])):
            stamp = f"stamped as token {int(tokens[at])} from rank {int(sources[at])}"
            return mismatch(None, None, "row", int(rows[at]), stamp, "a token that was sent")

        keys, order = (sources * bound + tokens).sort()
        rows, sources, tokens = rows[order], sources[order], tokens[order]
        copies = torch.bincount(keys, minlength=size * bound).view(size, bound)
        wanted = (self._owner_of(self._ids) == self.rank).any(2).long()
        if at := _first(copies != wanted):
            counts = str(int(copies[at])), str(int(wanted[at]))
            return mismatch(at[0], at[1], "copies", None, *counts)

        for chunk in self._chunks(len(rows)):
            whose = sources[chunk], tokens[chunk]
            for field, got, expected, wrong in self._compare(rows[chunk], *whose):
                if at := _first(wrong):
                    source, token = (int(part[at[0]]) for part in whose)
                    return mismatch(source, token, field, at[1], *_show(at, got, expected))
        self.delivered = len(rows)
        return None

    def _compare(
        self, rows: Tensor, sources: Tensor, tokens: Tensor
    ) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Each field's name, its values, those expected, and where they differ."""
        got, ids = self._got_ids[rows], self._ids[sources, tokens]
        ours, owners = self._owner_of(ids) == self.rank, self._owner_of(got)
        masked = (got == -1) | ((owners >= 0) & (owners != self.rank))
        yield "ids", got, ids, torch.where(ours, got != ids, ~masked)
        got, weights = self._got_weights[rows], self._weights[sources, tokens]
        yield "weights", got, weights, ours & (as_integers(got) != as_integers(weights))
        x, scales = self._on_the_wire(self._payload.rows(sources, tokens, self._salt))
        bits = as_integers(self._got_x)[rows]
        yield "payload", bits.view(x.dtype), x, bits != as_integers(x)
        if scales is not None and self._got_scales is not None:
            got = self._got_scales[rows]
            yield "scales", got, scales, as_integers(got) != as_integers(scales)

    def _verify_combine(self) -> Mismatch | None:
        mismatch = partial(Mismatch, self.case, "combine", self.rank)
        shape, out = self._transport.shape, self._out
        layouts = _layout(out.dtype, *out.shape), _layout(shape.dtype, self.sent, shape.hidden)
        if layouts[0] != layouts[1]:
            return mismatch(None, None, "layout", None, *layouts)

        ranks = torch.arange(len(self._counts), device=out.device)
        owners = self._owner_of(self._ids[self.rank, : self.sent])
        visited = (owners[:, :, None] == ranks).any(1)
        identity = self.case.experts == "identity"
        factors = (visited if identity else visited * (ranks + 1)).sum(1, keepdim=True)
        for chunk in self._chunks(self.sent):
            x = self._experts_input(*self._on_the_wire(self._own_rows(chunk))).float()
            factor = factors[chunk]
            size = x.abs().clamp(min=1) if identity else x.abs() * (factor > _EXACT_IN_BF16)
            got, expected, allowed = out[chunk].float(), x * factor, ERROR_BOUND * factor * size
            error = (got - expected).abs()
            if at := _first(~(error <= allowed)):
                token = chunk.start + at[0]
                returns = visited[token].nonzero().flatten().tolist()
                margin = f" within {float(allowed[at]):.3g}" if allowed[at] else ""
                text = f"{float(expected[at]):g}{margin} from the experts on ranks {returns}"
                return mismatch(self.rank, token, "output", at[1], f"{float(got[at]):g}", text)
            if identity:
                self.error = max(self.error, float((error / allowed).nan_to_num(0).max()))
        return None

    def _own_rows(self, chunk: slice) -> Tensor:
        tokens = self._tokens[chunk]
        return self._payload.rows(torch.full_like(tokens, self.rank), tokens, self._salt)

    def _on_the_wire(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        encoding = self._transport.shape.encoding
        return (x, None) if encoding is None else quantize(x, encoding)

    def _owner_of(self, ids: Tensor) -> Tensor:
        masked = len(self._owners) - 1
        return self._owners[ids.long().masked_fill((ids < 0) | (ids > masked), masked)]

    def _chunks(self, rows: int) -> list[slice]:
        step = max(1, _CHUNK // self._transport.shape.hidden)
        return [slice(start, start + step) for start in range(0, rows, step)]


def _first(wrong: Tensor) -> tuple[int, ...] | None:
    return tuple(wrong.nonzero()[0].tolist()) if wrong.any() else None


def _layout(dtype: torch.dtype, *shape: int) -> str:
    return f"{dtype} {list(shape)}"


def _show(at: tuple[int, ...], got: Tensor, expected: Tensor) -> tuple[str, str]:
    def show(tensor: Tensor) -> str:
        bits, width = as_integers(tensor)[at].cpu(), tensor.dtype.itemsize
        if tensor.dtype == torch.uint8:  # FP4's codes and scales
            return f"0x{int(bits) % 256:02x}"
        if not tensor.is_floating_point():
            return str(int(bits))
        value = float(bits.view(tensor.dtype).float())
        return f"{value:.9g} (0x{int(bits) % 256**width:0{2 * width}x})"

    return show(got), show(expected)
