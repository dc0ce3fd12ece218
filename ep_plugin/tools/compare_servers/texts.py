"""The text that the servers score: the user's files and prompts, or else our own sample."""

from collections.abc import Sequence
from pathlib import Path

from ep_plugin.errors import InputError
from ep_plugin.tools.files import decode_text, read_text

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_BYTES = 1 << 20

_FIX = "Give some tens of kilobytes of plain text, which are enough, or none to use the sample."


def read_texts(paths: Sequence[Path], prompts: Sequence[str]) -> list[str]:
    typed = [prompt.encode(errors="surrogateescape") for prompt in prompts]
    texts = [decode_text(data, "--prompt", MAX_BYTES, _FIX) for data in typed]
    texts += [read_text(path, MAX_BYTES, _FIX) for path in (paths if paths or typed else [SAMPLE])]
    texts = [text.replace("\r\n", "\n") for text in texts]
    if sum(len(text.encode()) for text in texts) > MAX_BYTES:
        raise InputError(f"the text as a whole is too large, at over {MAX_BYTES >> 20} MB. {_FIX}")
    return texts
