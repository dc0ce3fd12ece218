"""A benchmark's routings: generated ones, saved traces, and the groups of a model's folder."""

import json
import os
import pickle

import numpy as np
import pytest
import torch

from ep_plugin.errors import InputError
from ep_plugin.tools.workloads.draws import ROUTINGS, keep_best_groups
from ep_plugin.tools.workloads.models import PRESETS, Model, find_model
from ep_plugin.tools.workloads.traces import MAX_BYTES, RECORDINGS
from ep_plugin.tools.workloads.workload import Workload, digest

R1 = PRESETS["r1"]
SMALL = Model("small", 64, 16, 2, 32)
CONFIG = {"hidden_size": 32, "n_routed_experts": 32, "num_experts_per_tok": 4}
CONFIG |= {"moe_intermediate_size": 16, "n_group": 8, "topk_group": 3}
PINNED = {
    "uniform": "b9605751d7e74578",
    "group-limited": "cfd664b065669051",
    "correlated": "80735fc88e2654fd",
    "skewed": "4a673e7ed62e0444",
}


def load(ids):
    return ids.flatten().bincount(minlength=R1.num_experts).float()


def likeness(first, second):
    return float(torch.stack([load(first), load(second)]).corrcoef()[0, 1])


@pytest.fixture
def folder(tmp_path):
    def folder(**fields):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | fields))
        return find_model(str(tmp_path))

    return folder


@pytest.fixture
def save(tmp_path):
    def save(ids, name="trace.npy"):
        np.save(tmp_path / name, ids)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_digest_is_the_same_everywhere(routing):
    workload = pickle.loads(pickle.dumps(Workload(R1, routing, 7)))
    workload.ids(0, 5), workload.weights(0, 600), torch.rand(3)  # nothing before it counts
    assert digest(workload.ids(rank, 600) for rank in range(2)) == PINNED[routing]
    assert workload.identity() == routing and workload.note() is None


@pytest.mark.parametrize("routing", ROUTINGS)
def test_seed_rank_count_and_batch_each_draw_anew(routing):
    first, second = Workload(R1, routing), Workload(R1, routing, 1)
    points = [(first, 0, 8, 0), (second, 0, 8, 0), (first, 1, 8, 0), (first, 0, 9, 0)]
    points.append((first, 0, 8, 1))
    assert len({digest([w.ids(*point)[:8]]) for w, *point in points}) == 5
    assert len({float(w.weights(*point)[0, 0]) for w, *point in points}) == 5


@pytest.mark.parametrize("tokens", [0, 1, 1030])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_ids_are_distinct_experts(routing, tokens):
    for model in (*PRESETS.values(), Model("all", 64, 4, 4, 32, groups=4, topk_groups=4)):
        workload = Workload(model, routing)
        ids, weights = workload.ids(3, tokens), workload.weights(3, tokens)
        assert ids.shape == weights.shape == (tokens, model.topk)
        assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
        assert ((ids >= 0) & (ids < model.num_experts)).all() and (ids.sort()[0].diff() > 0).all()
        assert (weights > 0).all() and torch.allclose(weights.sum(1), torch.ones(tokens))


def test_uniform_and_group_limited_load_all_experts_alike():
    for routing, groups in {"uniform": 8, "group-limited": 4}.items():
        ids = Workload(R1, routing).ids(0, 8192)
        assert load(ids).std() == pytest.approx(16, rel=0.15)  # the root of the mean, 256
        assert max(len(set(row)) for row in (ids // 32).tolist()) == groups


def test_correlated_is_the_normal_model_within_one_batch():
    workload, random = Workload(R1, "correlated"), torch.Generator().manual_seed(0)

    def stated():
        shared, own = torch.randn(256, generator=random), torch.randn(32, 256, generator=random)
        return (0.45**0.5 * shared + 0.55**0.5 * own).topk(8).indices

    ours = sum(len(workload.ids(0, 32, batch).unique()) for batch in range(200))
    assert ours == pytest.approx(sum(len(stated().unique()) for _ in range(200)), rel=0.03)
    assert likeness(*workload.ids(0, 2048).chunk(2)) > 0.95
    assert likeness(workload.ids(0, 1024), workload.ids(1, 1024)) < 0.4


def test_skewed_is_zipf_and_the_same_on_all_ranks():
    workload = Workload(R1, "skewed")
    ids = workload.ids(0, 16384)
    shares = load(ids[:, 0]).sort(descending=True).values / len(ids)
    zipf = 1 / torch.arange(1, 257)
    assert torch.allclose(shares, zipf / zipf.sum(), atol=0.01)
    assert likeness(ids, workload.ids(1, 1000, batch=3)) > 0.95
    assert likeness(ids, Workload(R1, "skewed", 1).ids(0, 1000)) < 0.4


@pytest.mark.parametrize(
    ("version", "method"), [(3, "noaux_tc"), (2, "group_limited_greedy"), (2, "greedy")]
)
def test_groups_are_chosen_as_by_transformers(folder, version, method):
    name = f"deepseek_v{version}"
    module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    config = getattr(module, f"DeepseekV{version}Config")(**CONFIG, topk_method=method)
    router = getattr(module, f"DeepseekV{version}TopkRouter")(config)
    router.weight.data = torch.eye(32)
    logits = torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    scores = logits.sigmoid() if version == 3 else logits.softmax(1)
    ours = keep_best_groups(scores, folder(model_type=name, topk_method=method)).topk(4).indices
    assert torch.equal(ours.sort().values, router(logits)[2].sort().values)


def test_one_group_equals_uniform_and_says_so(folder):
    for model in (PRESETS["v2-lite"], folder(model_type="deepseek_v4"), folder(topk_group=8)):
        limited = Workload(model, "deepseek")
        assert torch.equal(limited.ids(0, 50), Workload(model).ids(0, 50))
        assert "equals uniform" in limited.note() and limited.identity() == "group-limited"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n_group": 5}, "n_group 5 does not divide"),
        ({"n_group": 0}, r">= 1 - at `\$.n_group`"),
        ({"topk_group": 9}, "topk_group 9 is over n_group 8"),
        ({"topk_group": None}, "topk_group is missing"),
        ({"n_group": 32}, "topk_group 3 leaves fewer experts"),
    ],
)
def test_impossible_groups(folder, fields, cause):
    with pytest.raises(InputError, match=cause):
        folder(**fields)


@pytest.mark.parametrize("routing", ["unifrom", "", ".", "absent.npy", "~nobody-here/x", "x" * 999])
def test_an_unknown_routing_lists_the_choices(routing):
    with pytest.raises(InputError, match="group-limited, correlated, skewed, granite, or the path"):
        Workload(R1, routing)


def test_ranks_take_adjacent_windows_that_wrap(save):
    rows = [[n, 15] for n in range(-1, 9)]
    workload = pickle.loads(pickle.dumps(Workload(SMALL, save(rows))))
    taken = torch.cat([workload.ids(rank, 12) for rank in range(2)])
    start = rows.index(taken[0].tolist())
    assert taken.dtype == torch.int32 and taken.tolist() == (rows * 4)[start : start + 24]
    workload.ids(0, 12).zero_()
    assert torch.equal(workload.ids(0, 12), taken[:12]) and workload.ids(0, 0).shape == (0, 2)
    assert len({int(workload.ids(0, 1, batch)[0, 0]) for batch in range(20)}) > 4
    assert workload.note() is None


def test_batches_walk_the_routed_layers_of_a_vllm_capture(save):
    ids = np.tile(np.array([[0, 0], [1, 2], [3, 4], [0, 5]], np.uint8), (9, 1, 1))
    workload = Workload(SMALL, save(ids))
    steps = [torch.cat([workload.ids(rank, 4, batch) for rank in range(3)]) for batch in range(3)]
    assert sorted(step.unique().tolist() for step in steps) == [[0, 5], [1, 2], [3, 4]]
    assert "highest id is 5, but small has 16" in workload.note()


def test_a_trace_is_known_by_its_ids(save):
    ids = np.arange(12).reshape(6, 2)
    forms = [ids, ids.astype(np.uint16), np.asfortranarray(ids, ">i4"), ids[:, None]]
    workloads = [Workload(SMALL, save(form, f"{n}.npy")) for n, form in enumerate(forms)]
    ((identity, _),) = {(w.identity(), digest([w.ids(1, 9)])) for w in workloads}
    assert identity == "trace:aecadeb7baf579e4"  # stored in provenance.json
    assert Workload(SMALL, save(ids[:5], "0.npy")).identity() != identity


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (np.ones((4, 2)), "holds float64"),
        (np.ones(2, int), r"shape \[2\]"),
        (np.ones((0, 2), int), r"shape \[0, 2\]"),
        (np.ones((4, 3), int), "3 experts per token, but small has 2"),
        ([[1, 2], [16, 3]], r"id 16 at \[1, 0\], but small has experts 0 to 15"),
        ([[1, -2]], r"id -2 at \[0, 1\]"),
        ([[[0, 0], [-1, -1]]], "routes nothing"),
        (np.array([[1, None]]), "not a whole .npy file of numbers"),
    ],
)
def test_a_trace_that_does_not_fit(save, ids, cause):
    with pytest.raises(InputError, match=rf"trace\.npy .*{cause}"):
        Workload(SMALL, save(ids))


def test_a_damaged_trace(save, tmp_path):
    save(np.ones((50, 2), int))
    whole = (tmp_path / "trace.npy").read_bytes()
    for n, data in enumerate(
        [b"", b"1,2\n3,4\n", whole[:20], whole[:-1], whole.replace(b"}", b"(")]
    ):
        (path := tmp_path / f"{n}.npy").write_bytes(data)
        with pytest.raises(InputError, match=r"not a whole \.npy file.*numpy\.save"):
            Workload(SMALL, str(path))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '|u1', 'fortran_order': False, 'shape': (True, 2)}",
        "{'descr': '|u1', 'fortran_order': False, 'shape': (4611686018427387904, 2)}",
        "{'descr': (), 'fortran_order': False, 'shape': (4, 2)}",
        "{[]: 1}",
        "-" * 9000 + "1",
        "1+" * 4000 + "1",
        " " * 20_000,
    ],
    ids=lambda header: header[-24:],
)
def test_a_damaged_header_gets_one_short_line(header, tmp_path):
    start = np.lib.format.magic(1, 0) + len(header).to_bytes(2, "little")
    (path := tmp_path / "trace.npy").write_bytes(start + header.encode() + bytes(range(8)))
    with pytest.raises(InputError, match=r"^the trace \S+ is not a whole \.npy file of numbers\."):
        Workload(SMALL, str(path))


def test_arrays_saved_one_after_another_are_not_cut_to_the_first(tmp_path):
    with (tmp_path / "trace.npy").open("wb") as file:
        np.save(file, [[1, 2]])
        np.save(file, [[3, 4]])
    with pytest.raises(InputError, match=r"more bytes after its first array.*numpy\.concatenate"):
        Workload(SMALL, file.name)


def test_a_huge_trace_is_refused_by_its_size(save):
    os.truncate(path := save([[1, 2]]), MAX_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 256 MiB"):
        Workload(SMALL, path)


def test_the_recorded_routing_is_named_like_its_file():
    model = Model("wide", 7168, 32, 8, 2048)
    named, by_path = Workload(model, "granite"), Workload(model, str(RECORDINGS["granite"].path))
    assert named.identity() == by_path.identity() and named.note() is None
    assert torch.equal(named.ids(1, 64), by_path.ids(1, 64))


@pytest.mark.parametrize("model", [R1, Model("top-4", 64, 32, 4, 32)], ids=lambda model: model.name)
def test_the_recorded_routing_is_refused_for_another_shape(model):
    """Under R1 its ids would all be those of the first rank."""
    with pytest.raises(InputError, match=f"top-8 of 32 experts, and {model.name} has.*ibm-granite"):
        Workload(model, "granite")
