"""Which files a model's name stands for. This needs neither torch nor the gguf package."""

import re
from pathlib import Path

from ep_plugin.checkpoints.gguf.errors import FileError

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_PIECE = re.compile(r"\.gguf\.part\d+of\d+$")
# vllm-gguf-plugin would download "repo:Q4_K_M", and only then fail to load it.
_GGUF_NAME = re.compile(r"(\.gguf|:(\w+-)*I?Q\d\w*)$")
# Hidden files; and the vision encoders, draft layers and importance matrices published with models.
_NOT_A_MODEL = re.compile(r"\.|mmproj|mtp-|imatrix|.*\.imatrix\.gguf$")
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.pt")
_MOST_NAMED = 8


def is_gguf(model: Path) -> bool:
    """Whether `model` is meant as a GGUF: a file, or a folder that has no other weights."""
    try:
        if model.is_dir():
            return not any(any(model.glob(p)) for p in _OTHER_WEIGHTS) and bool(_models_in(model))
        if model.is_file():
            with model.open("rb") as file:
                if file.read(4) == b"GGUF":
                    return True
    except OSError:
        pass  # whoever loads it reports that
    return bool(_GGUF_NAME.search(model.name))


def shard_paths(path: Path) -> list[Path]:
    """All the files of a model, from any one of them or from their folder."""
    if path.is_dir() and (models := _models_in(path)):
        if len(models) > 1:
            raise FileError(
                f"{path} holds {len(models)} GGUF models. Give the path of one: {_some(models)}."
            )
        path = models[0]
    if not path.is_file():
        raise FileError(f"there is no file {path}. Give the path of a GGUF file on this machine.")
    if _PIECE.search(path.name):
        raise FileError(f"{path} is one piece of a file. Join the pieces with cat, in their order.")
    match = _SHARD.fullmatch(path.name)
    if match is None:
        return [path]
    stem, count = match.groups()
    paths = [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
    if missing := [Path(shard.name) for shard in paths if not shard.is_file()]:
        raise FileError(
            f"{path.parent} lacks {_some(missing)}. Put all {len(paths)} shards in one folder."
        )
    return paths or [path]


def _models_in(folder: Path) -> list[Path]:
    """The first file of each. A published repository has a subfolder for each large one."""
    models: dict[Path, Path] = {}
    for path in sorted([*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]):
        if not any(map(_NOT_A_MODEL.match, path.relative_to(folder).parts)):
            models.setdefault(path.with_name(_SHARD.sub(r"\1-of-\2", path.name)), path)
    return list(models.values()) or sorted(folder.glob("*.gguf.part1of*"))


def _some(paths: list[Path]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(map(str, paths[:_MOST_NAMED])) + more
