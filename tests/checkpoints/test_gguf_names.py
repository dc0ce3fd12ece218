"""Which GGUF a name stands for, in a folder and on a hub of our own."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from support import hub as hubs
from support.hub import REPOSITORY

from ep_plugin.checkpoints.gguf.hub import HubModel
from ep_plugin.checkpoints.gguf.paths import is_gguf, on_hub, shard_paths
from ep_plugin.errors import LoadError

# In the ways that publishers name them.
PUBLISHED = [
    "UD-IQ1_S/R1-UD-IQ1_S-00001-of-00002.gguf", "UD-IQ1_S/R1-UD-IQ1_S-00002-of-00002.gguf",
    "R1-UD-IQ2_M.gguf", "R1-IQ2_M.gguf", "R1-Q2_K.gguf", "R1-Q2_K_L.gguf", "R1-BF16.gguf",
    "r1.q8_0.gguf", "R1-MXFP4_MOE.gguf", "R1-IQ2XXS-w2Q2K-imatrix.gguf",
    "R1-Q4_0.gguf", "R1-Zero-Q4_0.gguf", "R1.Q6_K.gguf.part1of2", "R1.Q6_K.gguf.part2of2",
    "mmproj-F16.gguf", "R1.mmproj-Q8_0.gguf", "mtp-R1-Q2_K.gguf", "imatrix_unsloth.gguf",
    "R1-imatrix.gguf", ".cache/R1-Q2_K.gguf", "R1-Q2_K.gguf.md5", "README.md",
    "R1-mtp-Q8_0.gguf", "R1-eagle3-BF16.gguf",
]  # fmt: skip
CHOICES = (
    "BF16, IQ2XXS, IQ2_M, MXFP4_MOE, Q2_K, Q2_K_L, R1-Q4_0.gguf, UD-IQ2_M, R1-Zero-Q4_0.gguf, "
    "Q6_K, UD-IQ1_S, q8_0."
)


@pytest.fixture
def folder(tmp_path):
    for name in PUBLISHED:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("UD-IQ1_S", PUBLISHED[:2]),
        ("iq1_s", PUBLISHED[:2]),
        (PUBLISHED[1], PUBLISHED[:2]),
        ("IQ2_M", ["R1-IQ2_M.gguf"]),
        ("UD-IQ2_M", ["R1-UD-IQ2_M.gguf"]),
        ("Q2_K", ["R1-Q2_K.gguf"]),
        ("Q8_0", ["r1.q8_0.gguf"]),
        ("IQ2XXS", ["R1-IQ2XXS-w2Q2K-imatrix.gguf"]),
        ("Zero-Q4_0", ["R1-Zero-Q4_0.gguf"]),
        ("R1-Q4_0.gguf", ["R1-Q4_0.gguf"]),
    ],
)
def test_a_quant_finds_its_files(folder, quant, files):
    assert shard_paths(Path(f"{folder}:{quant}")) == [folder / file for file in files]


@pytest.mark.parametrize(
    ("suffix", "start", "end"),
    [
        ("", "holds 12 GGUF models.", CHOICES),
        (":F16", "holds no GGUF model named F16.", CHOICES),
        (":Q4_0", "holds 2 GGUF models named Q4_0.", ": R1-Q4_0.gguf, R1-Zero-Q4_0.gguf."),
        (":Q6_K", "is one piece of a file.", "in their order."),
    ],
)
def test_a_name_that_is_not_one_model_gets_the_choices(folder, suffix, start, end):
    with pytest.raises(LoadError, match=start) as error:
        shard_paths(Path(f"{folder}{suffix}"))
    assert str(error.value).endswith(end)


def test_the_only_model_may_have_a_drafts_word_in_its_name(tmp_path):
    for name in ("M-mtp-Q8_0.gguf", "dflash-M-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert is_gguf(tmp_path) and shard_paths(tmp_path) == [tmp_path / "M-mtp-Q8_0.gguf"]


def test_which_names_are_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models/r1").mkdir(parents=True)
    for name, wanted in {
        "unsloth/DeepSeek-V3.2-GGUF:UD-TQ1_0": ("unsloth/DeepSeek-V3.2-GGUF", "UD-TQ1_0"),
        "a/b/Q8_0/c.gguf": ("a/b", "Q8_0/c.gguf"),
        "a/b-GGUF": ("a/b-GGUF", ""),
        **dict.fromkeys(["models/r1:Q8_0", "models/r1/c.gguf", "models/c.gguf", "/a/b/c.gguf"]),
    }.items():
        assert is_gguf(Path(name)) and on_hub(Path(name)) == wanted
    for name in ("deepseek-ai/DeepSeek-R1", "s3://bucket/r1", "models/r1", "r1"):
        assert not is_gguf(Path(name))


def write(path, value, **splitting):
    """Three tensors of 4 MiB."""
    writer = gguf.GGUFWriter(path, "deepseek2", **splitting)
    for name in "abc":
        writer.add_tensor(name, np.full(1 << 20, value, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(file for file in path.parent.iterdir() if file.name.startswith(path.stem))


@pytest.fixture(scope="module")
def revisions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    shards = write(folder / "T[1]-UD-IQ1_S.gguf", 1, split_max_tensors=2)
    (new,), (old,) = write(folder / "new.gguf", 2), write(folder / "old.gguf", 3)
    main = {f"UD-IQ1_S/{shard.name}": shard for shard in shards}
    return {"main": main | {"T-Q8_0.gguf": new}, "v1": {"T-Q8_0.gguf": old}}


@pytest.fixture
def hub(revisions, tmp_path):
    with hubs.serve(revisions, tmp_path / "hub") as served:
        yield served


def value_of(model):
    (value,) = {v for t in model.download().tensors.values() for v in t.map().view("f4")[[0, -1]]}
    return value


def refusal(*arguments, **more):
    with pytest.raises(LoadError) as error:
        HubModel(*arguments, **more).headers()
    return str(error.value)


def test_the_headers_come_before_the_weights(hub, revisions):
    model = HubModel(REPOSITORY, "UD-IQ1_S")
    early = model.headers()
    assert not hub.downloaded and hub.bytes_sent < 3 << 20
    assert value_of(model) == 1
    assert sorted(hub.downloaded) == list(revisions["main"])[:2]
    late = model.download()
    assert early.metadata == late.metadata
    for name, tensor in late.tensors.items():
        assert vars(early.tensors[name]) | {"path": tensor.path} == vars(tensor)

    sent, again = hub.bytes_sent, HubModel(REPOSITORY, "UD-IQ1_S")
    assert again.headers() == again.download() == late and hub.bytes_sent == sent


def test_a_revision_a_cache_and_a_token(hub, tmp_path):
    hub.token = "made-up"
    assert "If it is private, set HF_TOKEN" in refusal(REPOSITORY, "Q8_0")
    assert "Check the revision" in refusal(REPOSITORY, "Q8_0", "v2", token=hub.token)
    model = HubModel(REPOSITORY, "", "v1", str(tmp_path / "mine"), hub.token)
    assert list(model.headers().tensors) == ["a", "b", "c"] and value_of(model) == 3
    assert model.download().tensors["a"].path.is_relative_to(tmp_path / "mine")


def test_the_cache_serves_without_the_hub(hub, caplog):
    with hubs.offline():
        assert "Start once without HF_HUB_OFFLINE" in refusal(REPOSITORY, "Q8_0")
    shard = HubModel(REPOSITORY, "UD-IQ1_S").download().tensors["c"].path
    with hubs.offline():
        assert value_of(HubModel(REPOSITORY, "UD-IQ1_S")) == 1
        assert f"cached copy of {REPOSITORY} holds no GGUF model" in refusal(REPOSITORY, "Q8_0")
    assert "is used" not in caplog.text
    hub.is_down = True
    assert value_of(HubModel(REPOSITORY, "UD-IQ1_S")) == 1 and "is used" in caplog.text
    shard.unlink()
    assert f"lacks UD-IQ1_S/{shard.name}" in refusal(REPOSITORY, "UD-IQ1_S")


def test_what_the_hub_lacks_is_named(hub):
    assert "Check its name" in refusal("maker/Other-GGUF", "Q8_0")
    assert refusal(REPOSITORY, "Q4_K_M").endswith("behind its name: Q8_0, UD-IQ1_S.")


def test_a_branch_that_moves_after_its_headers_were_read(hub):
    model = HubModel(REPOSITORY, "Q8_0")
    hub.commits["main"] = "1" * 40
    with pytest.raises(LoadError, match="changed while it was read"):
        model.download()
