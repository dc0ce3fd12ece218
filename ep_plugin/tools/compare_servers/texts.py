"""The text that the servers score: the user's files and prompts, or else our own sample."""

from collections.abc import Sequence
from pathlib import Path

from ep_plugin.text import printable
from ep_plugin.tools.errors import InputError

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_BYTES = 1 << 20


def read_texts(paths: Sequence[Path], prompts: Sequence[str]) -> list[str]:
    texts = [_decode(prompt.encode(errors="surrogateescape"), "--prompt") for prompt in prompts]
    for path in paths if paths or prompts else [SAMPLE]:
        name = printable(str(path))
        try:
            with path.open("rb") as file:
                texts.append(_decode(file.read(MAX_BYTES + 1), name))
        except OSError as error:
            raise InputError(
                f"{name} cannot be read ({error.strerror}). Give --text a file of plain text."
            ) from None
    _check_size(sum(len(text.encode()) for text in texts), "the text as a whole")
    return texts


def _decode(data: bytes, name: str) -> str:
    _check_size(len(data), name)
    fix = "Save it as plain text in UTF-8."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (at byte {error.start}). {fix}") from None
    if "\0" in text:
        raise InputError(f"{name} has NUL bytes, as UTF-16 and binary files do. {fix}")
    if not text.strip():
        raise InputError(f"{name} is empty. Give some text, or leave it out to use the sample.")
    return text.replace("\r\n", "\n")


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Give a part of it: some tens of "
            "kilobytes are enough for a verdict."
        )
