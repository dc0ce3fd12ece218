"""The router, against a token-by-token choice in float64."""

import math

import pytest
import torch
from support import harness, oracle

from ep_plugin.experts import router as routers
from ep_plugin.experts.router import Router

BF16 = torch.bfloat16
# Experts, top-k, scoring, bias, groups, kept groups, renormalized.
RULES = {
    "v2-lite": (64, 6, "softmax", False, 1, 1, False),
    "v2": (160, 6, "softmax", False, 8, 3, False),
    "r1": (256, 8, "sigmoid", True, 8, 4, True),
    "v4-pro": (384, 6, "sqrtsoftplus", True, 1, 1, True),
    "odd-groups": (21, 5, "sigmoid", True, 3, 2, True),
    "a-group-a-lane": (64, 4, "softmax", True, 32, 2, True),
    "all-experts": (4, 4, "sigmoid", False, 2, 2, False),
    "largest": (512, 32, "softmax", False, 1, 1, True),
}


@pytest.fixture(params=["cpu", "wave32", "wave64", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param.startswith("wave"):
        module = harness.load(request.getfixturevalue("simt")(int(request.param[4:])))
        monkeypatch.setattr("ep_plugin.ops.extension._module", module)
        monkeypatch.setattr(routers, "describe", harness.describe)
    return "cuda" if request.param == "gpu" else "cpu"


def make(rule, device, hidden=8):
    experts, topk, scoring, biased, *rest = RULES[rule]
    random = oracle.generator(0)
    gate = (torch.randn(experts, hidden, generator=random) / hidden**0.5).to(device, BF16)
    bias = torch.randn(experts, generator=random).to(device) / 4 - 1 if biased else None
    return Router(gate, topk, scoring, bias, *rest, scale=2.5)


def choose_exactly(router, logits):
    """The weight of each chosen expert."""
    scores = {
        "softmax": [math.exp(v) / sum(map(math.exp, logits)) for v in logits],
        "sigmoid": [1 / (1 + math.exp(-v)) for v in logits],
        "sqrtsoftplus": [math.log1p(math.exp(v)) ** 0.5 for v in logits],
    }[router.scoring]
    bias = [0] * len(logits) if router.bias is None else router.bias.tolist()
    keys, size = [s + b for s, b in zip(scores, bias, strict=True)], len(logits) // router.groups
    counted = 1 if router.bias is None else 2
    groups = [range(first, first + size) for first in range(0, len(keys), size)]
    groups.sort(key=lambda group: -sum(sorted(keys[e] for e in group)[-counted:]))
    allowed = [expert for group in groups[: router.kept_groups] for expert in group]
    chosen = sorted(allowed, key=lambda expert: -keys[expert])[: router.topk]
    total = sum(scores[expert] for expert in chosen) if router.renormalize else 1
    return {expert: router.scale * scores[expert] / total for expert in chosen}


@pytest.mark.parametrize("rule", RULES)
def test_choices_and_weights(device, rule):
    router = make(rule, device)
    logits = 2 * torch.randn(9, len(router.gate), generator=oracle.generator(1))
    padding = torch.arange(9) == 3
    weights, ids = router.choose(logits.to(device), padding.to(device))
    assert (ids[3] == -1).all()
    assert not weights[3].any()
    for token in (~padding).nonzero().flatten():
        got = dict(zip(ids[token].tolist(), weights[token].tolist(), strict=True))
        assert got == pytest.approx(choose_exactly(router, logits[token].tolist()), rel=1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_any_logits_give_different_valid_experts(device, rule, dtype):
    router = make(rule, device)
    values = torch.tensor([0, torch.nan, -torch.nan, torch.inf, -torch.inf, -1000])
    logits = values[:, None].repeat(1, len(router.gate)).to(device, dtype)
    weights, ids = router.choose(logits)
    for row in ids.tolist():
        assert len(set(row) & set(range(len(router.gate)))) == router.topk
    assert weights[1:3].isnan().all()
    assert weights[0].isfinite().all()


@pytest.mark.parametrize(
    ("rule", "tokens", "hidden"),
    [("odd-groups", 1, 8), ("odd-groups", 3, 7168), ("all-experts", 8, 8192), ("r1", 9, 64)],
)
def test_the_gate(device, rule, tokens, hidden):
    router = make(rule, device, hidden)
    x = oracle.random_batch(tokens, hidden, 1, 1, BF16, 0, device)[0]
    wanted = x.cpu().double() @ router.gate.cpu().double().T
    torch.testing.assert_close(router.logits(x).cpu().double(), wanted, rtol=2**-8, atol=1e-5)
