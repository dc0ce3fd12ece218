"""csrc/pairs, at both wave sizes and on the GPU."""

import pytest
import torch
from support.oracle import generator

from ep_plugin.abi import TILE_WORDS
from ep_plugin.ops.pairs import group_pairs, max_tiles, sum_pairs
from ep_plugin.ops.stamps import stamp
from ep_plugin.ops.timers import Timers

GUARD = 0x5A5A5A5A


def group(ids, expert_map, num_local, tile_rows, device):
    sizes = [ids.numel(), ids.numel(), 2, max_tiles(ids.numel(), num_local, tile_rows) * TILE_WORDS]
    buffers = [torch.full((size + 8,), GUARD, dtype=torch.int32, device=device) for size in sizes]
    experts, pairs, num_live, tiles = (buffer[:-8] for buffer in buffers)
    group_pairs(
        ids.to(device), None if expert_map is None else expert_map.to(device), num_local, tile_rows,
        experts.view(ids.shape), [pairs, num_live, tiles.view(-1, TILE_WORDS)], None, (),
    )  # fmt: skip
    assert all((buffer[-8:] == GUARD).all() for buffer in buffers)
    return experts.tolist(), pairs.tolist(), num_live.tolist(), tiles.view(-1, TILE_WORDS).tolist()


@pytest.mark.parametrize(
    ("tokens", "topk", "num_local", "tile_rows", "mapped"),
    [
        (1, 1, 1, 16, False),
        (1, 8, 16, 16, True),
        (33, 6, 64, 16, False),
        (70, 3, 65, 2, True),
        (700, 8, 3, 128, False),
        (300, 8, 1024, 16, False),
    ],
)
def test_every_live_pair_is_in_one_tile_of_its_expert(
    kernel_device, tokens, topk, num_local, tile_rows, mapped
):
    rng = generator(tokens)
    num_global = 2 * num_local if mapped else num_local
    expert_map = (torch.randperm(num_global, generator=rng) - num_local).clamp(min=-1).int()
    ids = torch.randint(-1, num_global + 1, (tokens, topk), generator=rng, dtype=torch.int32)
    places = expert_map.tolist() if mapped else range(num_local)
    wanted = [places[i] if 0 <= i < num_global else -1 for i in ids.flatten().tolist()]

    experts, pairs, num_live, tiles = group(
        ids, expert_map if mapped else None, num_local, tile_rows, kernel_device
    )
    assert experts == wanted
    assert all(0 <= rows <= tile_rows for _, _, rows, _ in tiles)
    tiled = [(pair, e) for e, first, rows, _ in tiles for pair in pairs[first : first + rows]]
    assert sorted(tiled) == [(pair, e) for pair, e in enumerate(wanted) if e >= 0]
    assert num_live == [len(tiled), sum(rows > 0 for _, _, rows, _ in tiles)]
    for expert in range(num_local):
        words = [word for e, _, rows, word in tiles if rows and e == expert]
        bands = [words[first : first + 8] for first in range(0, len(words), 8)]
        assert all(band == [len(band) << 16 | i for i in range(len(band))] for band in bands)


def test_the_routing_that_needs_the_most_tiles_fits(kernel_device):
    ids = torch.arange(5, dtype=torch.int32).repeat(17)[:, None]
    *_, tiles = group(ids, None, 5, 16, kernel_device)
    assert [rows for _, _, rows, _ in tiles] == [16, 1] * 5


@pytest.mark.parametrize(
    ("pairs", "wanted"),
    [(160, [160]), (161, [128, 33]), (257, [144, 113]), (320, [160, 160]), (384, [128] * 3)],
)
def test_a_tile_passes_a_power_of_two_only_to_save_a_tile(kernel_device, pairs, wanted):
    *_, tiles = group(torch.zeros((pairs, 1), dtype=torch.int32), None, 1, 160, kernel_device)
    assert [rows for _, _, rows, _ in tiles if rows] == wanted


@pytest.mark.parametrize(
    ("tokens", "topk", "hidden"), [(4, 3, 264), (70, 8, 16), (4, 70, 6), (1024, 6, 8)]
)
def test_the_sum_adds_a_shared_row_to_all_but_padding(kernel_device, tokens, topk, hidden):
    """Only expert 0 is here. The first tokens have no id, an invalid one, and another rank's."""
    rng = generator(tokens)
    places = torch.tensor([0, -1], dtype=torch.int32)
    ids = torch.randint(2, (tokens, topk), generator=rng, dtype=torch.int32)
    ids[:3], ids[1, 0], ids[2, -1] = -1, 2, 1
    weights = torch.rand(tokens, topk, generator=rng)
    rows = torch.randn(tokens, topk, hidden, generator=rng).bfloat16()
    shared = torch.randn(tokens, hidden, generator=rng).bfloat16()
    rows[ids != 0], shared[:2] = torch.nan, torch.nan
    wanted = (rows.double().nan_to_num() * weights[..., None]).sum(1) + shared.nan_to_num()

    given = (
        rows.flatten(0, 1),
        (ids == 0).int() - 1,
        shared + torch.nan,
        ids,
        places,
        weights,
        shared,
    )
    rows, experts, out, ids, places, weights, shared = (t.to(kernel_device) for t in given)
    sum_pairs(rows, experts, out, None, None, ids, places, 1, -1, weights, shared)
    torch.testing.assert_close(out.cpu().double(), wanted, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("hidden", "topk"), [(8, 1), (1032, 6), (133, 9), (16, 70)])
def test_the_sum_is_fp32_in_slot_order_and_skips_masked_rows(kernel_device, dtype, hidden, topk):
    rng = generator(hidden)
    rows = torch.randn(5, topk, hidden, generator=rng).to(dtype)
    experts = torch.randint(-1, 2, (5, topk), generator=rng, dtype=torch.int32)
    experts[0], experts[1] = -1, 0
    rows[experts < 0] = torch.nan
    rows[1, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    wanted = torch.zeros(5, hidden)
    for slot in range(topk):
        wanted += torch.where(experts[:, slot, None] >= 0, rows[:, slot].float(), 0)

    out = torch.full((5, hidden), torch.nan, dtype=dtype, device=kernel_device)
    sum_pairs(rows.flatten(0, 1).to(kernel_device), experts.to(kernel_device), out)
    torch.testing.assert_close(out.cpu(), wanted.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [3, 1024])
def test_the_sum_can_apply_the_weights(kernel_device, tokens):
    rng = generator(tokens)
    rows = torch.randn(tokens, 3, 129, generator=rng)
    experts = torch.randint(-1, 2, (tokens, 3), generator=rng, dtype=torch.int32)
    weights = torch.rand(tokens, 3, generator=rng).masked_fill(experts < 0, torch.nan)
    wanted = (rows.double() * weights.nan_to_num()[..., None]).sum(1)
    out = torch.full((tokens, 129), torch.nan, device=kernel_device)
    rows, experts, weights = (t.to(kernel_device) for t in (rows.flatten(0, 1), experts, weights))
    sum_pairs(rows, experts, out, pair_weights=weights)
    torch.testing.assert_close(out.cpu(), wanted.float())


@pytest.mark.parametrize(
    ("tokens", "topk", "hidden"),
    [(1, 6, 2048), (8, 8, 264), (9, 8, 264), (64, 1, 8), (3, 9, 64), (2, 3, 6)],
)
def test_a_sum_of_few_pairs_has_the_same_bits_and_counts(kernel_device, tokens, topk, hidden):
    """Given the ids, a sum of up to 64 pairs and 8 slots finds the live ones from those."""
    rng = generator(hidden)
    places = torch.tensor([1, -1, 0, 2], dtype=torch.int32)
    ids = torch.randint(-2, 5, (tokens, topk), generator=rng, dtype=torch.int32)
    ids[0, -1], ids[1:2] = 0, -1
    valid = (ids >= 0) & (ids < len(places))
    experts = torch.where(valid, places[ids.clamp(0, 3)], -1)
    weights = torch.randn(tokens, topk, generator=rng).masked_fill(experts < 0, torch.nan)
    rows = torch.randn(tokens, topk, hidden, generator=rng).bfloat16()
    rows[experts < 0], rows[0, -1, -1] = torch.nan, torch.inf
    terms = rows.double() * weights[..., None]
    wanted = torch.where(experts[..., None] >= 0, terms, 0).sum(1)

    timers = Timers(kernel_device, per_expert=3)
    span = timers.span("experts", tokens, layer=5, alone=True)
    pairs = [tensor.to(kernel_device) for tensor in (rows.flatten(0, 1), experts)]
    routing, weights = (ids.to(kernel_device), places.to(kernel_device)), weights.to(kernel_device)
    got, plain = torch.full((2, tokens + 1, hidden), 7, dtype=rows.dtype, device=kernel_device)
    stamp(span.counters, span.place)
    sum_pairs(*pairs, got[:-1], span.counters, span.place, *routing, 3, 0, weights)
    sum_pairs(*pairs, plain[:-1], pair_weights=weights)
    assert torch.equal(got.view(torch.int16), plain.view(torch.int16))
    torch.testing.assert_close(got[:-1].cpu().double(), wanted, rtol=2**-8, atol=1e-6)

    counted = timers.read()
    assert (counted.tokens, counted.nonfinite) == (valid.any(1).sum(), 1)
    assert counted.invalid_ids == (~valid & (ids != -1)).sum()
    assert counted.per_expert[5].tolist() == [(experts == place).sum() for place in range(3)]
    assert counted.routes.sum() == counted.layer_calls[5] == 1 and not counted.is_inside_a_layer


def test_an_op_refuses_a_tensor_of_the_wrong_layout(kernel_device):
    rows, out = torch.zeros(2, 4, 8, device=kernel_device)
    experts = torch.zeros(4, 1, dtype=torch.int64, device=kernel_device)
    with pytest.raises(ValueError, match=r"pair_expert must be contiguous torch.int32 \[4, 1\]"):
        torch.ops.ep_plugin.sum_pairs(rows, experts, out)


@pytest.mark.parametrize(("tokens", "num_local"), [(4, 0), (3, 2)])
def test_a_sum_refuses_ids_that_its_pairs_cannot_have_come_from(kernel_device, tokens, num_local):
    rows, out = torch.zeros(2, 4, 8, device=kernel_device)
    experts = torch.zeros(4, 1, dtype=torch.int32, device=kernel_device)
    with pytest.raises(ValueError, match=rf"pair_expert came from, not \[{tokens}, 1\] and"):
        sum_pairs(rows, experts, out, ids=experts[:tokens], num_local=num_local)
