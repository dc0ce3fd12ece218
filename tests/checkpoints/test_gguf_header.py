"""Our parser of a GGUF's header: against the gguf package's, and on damaged files."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Type

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.errors import LoadError

VALUES = {
    Type.UINT8: 255, Type.INT8: -128, Type.UINT16: 65535, Type.INT16: -2, Type.UINT32: 2**32 - 1,
    Type.INT32: -3, Type.UINT64: 2**64 - 1, Type.INT64: -(2**63), Type.FLOAT32: 0.1,
    Type.FLOAT64: 0.1, Type.BOOL: True, Type.STRING: "naïve 专家\n",
}  # fmt: skip


def write(path, alignment=32, **arguments):
    writer = gguf.GGUFWriter(path, "deepseek2", **arguments)
    writer.add_custom_alignment(alignment)
    for kind, value in VALUES.items():
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, Type.ARRAY, kind)
    writer.add_tensor("vector", np.arange(3, dtype=np.float32))
    blocks = np.arange(2 * 3 * 34, dtype=np.uint8).reshape(2, 3, 34)
    writer.add_tensor("blocks", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("matrix", np.eye(2, 5, dtype=np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_it_reads_what_the_gguf_package_reads(tmp_path, alignment):
    path = write(tmp_path / "all.gguf", alignment)
    ours, theirs = Checkpoint.open(path), gguf.GGUFReader(path)
    fields = {key: f.contents() for key, f in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == fields
    assert [(t.name, t.type, t.shape, t.map().tobytes()) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
    ]


def test_a_vocabulary_that_takes_many_reads(tmp_path):
    draw = random.Random(0)
    tokens = ["专家ab"[: draw.randrange(5)] * draw.randrange(9) for _ in range(160_000)]
    tokens[1000] = "long" * (1 << 20)
    texts = array(Type.STRING, len(tokens)) + b"".join(text(token.encode()) for token in tokens)
    (tmp_path / "large.gguf").write_bytes(start(keys=2) + texts + number(b"last", 7))
    assert Checkpoint.open(tmp_path / "large.gguf").metadata == {"k": tokens, "last": 7}


def refusal(path):
    with pytest.raises(LoadError) as error:
        Checkpoint.open(path)
    return str(error.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def array(kind, count, key=b"k"):
    return text(key) + struct.pack("<IIQ", Type.ARRAY, kind, count)


def number(key, value):
    return text(key) + struct.pack("<II", Type.UINT32, value)


def tensor(shape, kind=0, offset=0, name=b"t"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


DAMAGED = {
    "key k claims 1,099,511,627,776 elements": start(keys=1) + array(Type.INT32, 2**40),
    "key k claims 1,073,741,824 elements": start(keys=1) + array(Type.STRING, 2**30),
    "key k has values of type 9": start(keys=1) + array(Type.ARRAY, 1),
    "key k has values of type 13": start(keys=1) + text(b"k") + struct.pack("<I", 13),
    "key k claims 4,294,967,296 bytes": start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**32),
    "past its limit of 128 MiB": start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**27),
    "key number 1 claims 70,000 bytes": start(keys=1) + struct.pack("<Q", 70000),
    "key number 1 has text that is not UTF-8": start(keys=1) + text(b"\xff"),
    r"key \x1b[2J\n comes twice": start(keys=2) + 2 * number(b"\x1b[2J\n", 1),
    "claims 1,099,511,627,776 keys": start(keys=2**40),
    "claims 1,099,511,627,776 tensors": start(tensors=2**40),
    "tensor number 1 claims 65 bytes": start(1) + tensor([1], name=b"t" * 65),
    "tensor t claims 5 dimensions": start(1) + tensor([1] * 5),
    "tensor t is [], not whole": start(1) + tensor([]),
    "tensor t is [100], not whole q8_0": start(1) + tensor([100], kind=8),
    "tensor t has type 999": start(1) + tensor([1], kind=999),
    "tensor t has type 137 (IQ2_K in ik_llama.cpp)": start(1) + tensor([256], kind=137),
    "key k has text that is not UTF-8": start(keys=1) + array(8, 2) + text(b"a") + text(b"\xff"),
    "tensor t ends at byte": start(1) + tensor([2**63] * 4),
    "tensor t comes twice": start(2) + tensor([8]) + tensor([8], offset=32),
    "tensor u does not start where": start(2) + tensor([8]) + tensor([8], name=b"u"),
    "general.alignment is 0": start(keys=1) + number(b"general.alignment", 0),
    "general.alignment is 48": start(keys=1) + number(b"general.alignment", 48),
    "split.count is 'x'": start(keys=1) + text(b"split.count") + struct.pack("<I", 8) + text(b"x"),
    "GGUF version 1": start(version=1),
    "Git LFS pointer": b"version https://git-lfs",
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_header_is_refused_before_it_takes_memory(tmp_path, message):
    """Also where 16 GiB follow, as in a real file, so that the lengths alone are no proof."""
    path = tmp_path / "damaged.gguf"
    with path.open("wb") as file:
        file.write(DAMAGED[message])
        file.truncate(16 << 30)  # sparse
    tracemalloc.start()
    try:
        assert message in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
        path.unlink()


def test_49_bytes_that_promise_four_terabytes(tmp_path):
    path = tmp_path / "small.gguf"
    assert path.write_bytes(start(keys=1) + array(Type.INT32, 2**40)) == 49
    assert "key k claims" in refusal(path)
    path.write_bytes(start(keys=1) + array(Type.INT32, 2**20))
    assert "ends within its header, at key k" in refusal(path)


def test_the_limit_is_on_all_arrays_together(tmp_path):
    path, count = tmp_path / "arrays.gguf", 3 << 20
    arrays = [array(Type.UINT8, count, key) + bytes(count) for key in (b"a", b"b")]
    path.write_bytes(start(keys=2) + b"".join(arrays))
    assert "key b claims 3,145,728 elements" in refusal(path)


def test_a_big_endian_file_is_named(tmp_path):
    assert "big-endian" in refusal(write(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))


def test_any_changed_byte_gives_a_file_or_a_message(tmp_path):
    path = write(tmp_path / "changed.gguf")
    whole, draw, messages = path.read_bytes(), random.Random(0), []
    for place in range(gguf.GGUFReader(path).data_offset):
        path.write_bytes(whole[:place] + bytes([draw.randrange(256)]) + whole[place + 1 :])
        try:
            Checkpoint.open(path)
        except LoadError as error:
            messages.append(str(error))
    assert len(messages) > 500 and all(map(str.isprintable, messages))
