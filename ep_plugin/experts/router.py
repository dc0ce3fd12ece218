"""A layer's router: the gate's matmul, the scores, and the choice of each token's experts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_plugin.abi import MAX_ROUTER_EXPERTS, MAX_TOPK, SCORINGS, Scoring
from ep_plugin.ops import router as ops
from ep_plugin.ops.device import describe

Choices = tuple[Tensor, Tensor]  # FP32 weights and int32 ids, [tokens, topk]


@dataclass(frozen=True)
class Router:
    """A token's experts are its best within its best `kept_groups` groups. With a bias, a group
    counts as its two best experts together, and otherwise as its best. The bias sways the choice
    and not the weights."""

    gate: Tensor  # [experts, hidden]
    topk: int
    scoring: Scoring
    bias: Tensor | None = None  # FP32 [experts]
    groups: int = 1
    kept_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0
    logits_dtype: torch.dtype = torch.bfloat16

    def __call__(self, x: Tensor) -> Choices:
        return self.choose(self.logits(x))

    def why_not(self) -> str | None:
        """Why the kernel does not have this rule."""
        experts, groups = len(self.gate), self.groups
        if self.scoring not in SCORINGS:
            return f"it scores by {self.scoring}"
        if self.bias is not None and self.bias.dtype != torch.float32:
            return f"its bias is {self.bias.dtype}"
        size, shares = experts // groups, 1 << (groups - 1).bit_length()
        is_even = experts % groups == 0 and size > 1 and groups <= MAX_TOPK
        fits = size * shares <= MAX_ROUTER_EXPERTS and self.topk <= MAX_TOPK
        if not (is_even and fits and self.topk <= self.kept_groups * size <= experts):
            return f"it takes {self.topk} of {experts} experts in {groups} group(s)"
        return None

    def has_kernel_for(self, x: Tensor) -> bool:
        """Whether logits() runs a kernel of ours. With more tokens a library's matmul is faster."""
        return ops.gate_takes(x, self.gate) and describe(x.device).arch != "cpu"

    def logits(self, x: Tensor) -> Tensor:
        if not self.has_kernel_for(x):
            return F.linear(x, self.gate).to(self.logits_dtype)
        logits = x.new_empty((len(x), len(self.gate)), dtype=self.logits_dtype)
        ops.gate_logits(x, self.gate, logits)
        return logits

    def choose(self, logits: Tensor, padding: Tensor | None = None) -> Choices:
        """A token that `padding` marks gets ids of -1."""
        if describe(logits.device).arch == "cpu":
            weights, ids = self.expected(logits)
            if padding is None:
                return weights, ids
            return weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)
        weights = logits.new_empty((len(logits), self.topk), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        rule = (self.scoring, self.groups, self.kept_groups, self.renormalize, self.scale)
        ops.choose_experts(logits, self.bias, padding, *rule, weights, ids)
        return weights, ids

    def expected(self, logits: Tensor) -> Choices:
        """In plain torch."""
        scores = _SCORES[self.scoring](logits.float())
        keys = scores if self.bias is None else scores + self.bias
        if self.kept_groups < self.groups:
            grouped = keys.unflatten(1, (self.groups, -1))
            ranks = grouped.topk(1 if self.bias is None else 2).values.sum(2)
            lost = ranks.topk(self.groups - self.kept_groups, largest=False).indices
            keys = grouped.scatter(1, lost[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
        ids = keys.flatten(1).topk(self.topk).indices
        weights = scores.gather(1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * self.scale, ids.int()


_SCORES = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}
