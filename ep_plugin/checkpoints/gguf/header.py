"""Parses the header of one GGUF file, and trusts none of its lengths.

The gguf package's reader builds an array for each element that a count promises, whether or not the
file has it. That takes seconds for a real vocabulary, and all memory for a damaged count.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from ep_plugin.checkpoints.gguf.errors import FETCH_AGAIN, FileError, brief

# DeepSeek V3 has about 5 MiB, 400,000 array elements, 60 keys and 1,100 tensors.
MAX_BYTES, MAX_ELEMENTS, MAX_ENTRIES = 128 << 20, 1 << 22, 1 << 16
_MAX_DIMENSIONS, _MAX_NAME_BYTES, _MAX_KEY_BYTES = 4, 64, 65535  # the format's own
_READ_AT_ONCE = 1 << 20  # bytes. From the hub, each read is a request.
_LENGTH = struct.Struct("<Q")

_NUMBERS = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.BOOL: "?",
    GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.FLOAT32: "f",
    GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q", GGUFValueType.FLOAT64: "d",
}  # fmt: skip


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in weights, and in torch's order
    type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    alignment: int
    data_start: int
    file_size: int


def damaged(path: Path, why: str) -> FileError:
    return FileError(f"{path} is damaged: {why}. {FETCH_AGAIN}")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(file, path, path.stat().st_size)
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}.") from None


def parse_header(file: BinaryIO, name: Path, size: int) -> Header:
    return _Parser(file, name, size).header()


class _Parser:
    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file, self._path, self._size = file, path, size
        self._data = bytearray()  # what has been read, from the file's start
        self._position = self._elements = 0
        self._place = "the start"  # what is being read

    def header(self) -> Header:
        self._check_version()
        num_tensors = self._count("Q", MAX_ENTRIES, "tensors")
        metadata: dict[str, Any] = {}
        for number in range(self._count("Q", MAX_ENTRIES, "keys")):
            self._place = f"key number {number + 1}"
            key = self._text(_MAX_KEY_BYTES)
            self._place = f"key {brief(key)}"
            if key in metadata:
                raise self._damaged("comes twice")
            metadata[key] = self._value()
        tensors = [self._tensor(number) for number in range(num_tensors)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"general.alignment is {brief(alignment)}, no power of two")
        data_start = self._position + -self._position % alignment
        return Header(metadata, tensors, alignment, data_start, self._size)

    def _check_version(self) -> None:
        if (start := self._bytes(4)) != b"GGUF":
            raise FileError(
                f"{self._path} is not a GGUF file: it starts with {start!r}. Download the file "
                "itself, and not its web page or its Git LFS pointer."
            )
        version = self._number("I")
        if version and version % (1 << 24) == 0:
            raise FileError(f"{self._path} is big-endian. Convert it with gguf-convert-endian.")
        if version not in (2, 3):
            raise FileError(
                f"{self._path} has GGUF version {version}, and only 2 and 3 are known. "
                + FETCH_AGAIN
            )

    def _tensor(self, number: int) -> TensorEntry:
        self._place = f"tensor number {number + 1}"
        name = self._text(_MAX_NAME_BYTES)
        self._place = f"tensor {name}"
        shape = self._numbers("Q", self._count("I", _MAX_DIMENSIONS, "dimensions"))[::-1]
        return TensorEntry(name, shape, self._number("I"), self._number("Q"))

    def _value(self) -> Any:
        kind = self._number("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        kind = self._number("I")
        count = self._count("Q", MAX_ELEMENTS - self._elements, "elements")
        self._elements += count
        return self._values(kind, count)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._texts(count)
        if kind not in _NUMBERS:  # which includes arrays of arrays, as in llama.cpp
            raise self._damaged(f"has values of type {kind}, which are neither numbers nor text")
        return list(self._numbers(_NUMBERS[kind], count))

    def _texts(self, count: int) -> list[str]:
        """Nearly all of a header. Only a text that is damaged or not yet read is checked."""
        texts: list[str] = []
        data, position, length_at = self._data, self._position, _LENGTH.unpack_from
        for _ in range(count):
            try:
                start = position + _LENGTH.size
                if (end := start + length_at(data, position)[0]) <= len(data):
                    texts.append(data[start:end].decode())
                    position = end
                    continue
            except (struct.error, UnicodeDecodeError):
                pass
            self._position = position
            texts.append(self._text(MAX_BYTES))
            position = self._position
        self._position = position
        return texts

    def _text(self, most: int) -> str:
        try:
            return self._bytes(self._count("Q", most, "bytes of text")).decode()
        except UnicodeDecodeError:
            raise self._damaged("has text that is not UTF-8") from None

    def _count(self, code: str, most: int, things: str) -> int:
        count: int = self._number(code)
        if count > most:
            raise self._damaged(f"claims {count:,} {things}, where the limit is {most:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if len(self._data) < self._position <= self._size:
            if self._position > MAX_BYTES:
                raise self._damaged(f"takes the header past its limit of {MAX_BYTES >> 20} MiB")
            end = min(self._position + _READ_AT_ONCE, self._size, MAX_BYTES)
            self._data += self._file.read(end - len(self._data))
        if self._position > len(self._data):
            raise FileError(f"{self._path} ends within its header, at {self._place}. {FETCH_AGAIN}")
        return bytes(self._data[self._position - count : self._position])

    def _damaged(self, why: str) -> FileError:
        return damaged(self._path, f"{self._place} {why}")
