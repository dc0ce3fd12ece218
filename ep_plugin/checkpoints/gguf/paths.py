"""Which files a model's name stands for. This needs neither torch nor the gguf package."""

# Path's own tests raise for a folder that may not be read.
# ruff: noqa: PTH110, PTH112, PTH113

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from ep_plugin.checkpoints.gguf.errors import FileError, brief

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_PIECE = re.compile(r"(?<=\.gguf)\.part\d+of\d+$")
_QUANT = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q|B?F|(MX|NV)?FP)\d\w*", re.IGNORECASE)
# A repository, with a quant behind a colon or with the path of a file.
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+)|/(.+\.gguf))?")
# Hidden files, and the vision encoders and drafts that are published with models.
_DRAFT = re.compile(r"(mtp|dflash|dspark|eagle3)-")
_NOT_A_MODEL = re.compile(rf"(^|/)(\.|{_DRAFT.pattern})|mmproj")
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.pt")
_MOST_SHARDS_NAMED, _MOST_MODELS_NAMED = 8, 64


def is_gguf(model: Path) -> bool:
    """Whether `model` is meant as a GGUF. A folder is if it has no other weights."""
    try:
        if model.is_dir():
            other = any(any(model.glob(pattern)) for pattern in _OTHER_WEIGHTS)
            return not other and bool(_models(_files_in(model)))
        if model.is_file():
            with model.open("rb") as file:
                if file.read(4) == b"GGUF":
                    return True
    except OSError:
        pass  # whoever loads it reports that
    if hub := on_hub(model):
        return bool(hub[1]) or hub[0].upper().endswith("-GGUF")
    has_quant = _in_folder(model) or _QUANT.match(model.name.partition(":")[2])
    return bool(has_quant or model.suffix == ".gguf" or _PIECE.search(model.name))


def on_hub(model: Path) -> tuple[str, str] | None:
    """The repository, and the quant or file if one is named. What is on this machine goes first."""
    match = _ON_HUB.fullmatch(str(model))
    if match is None or os.path.exists(match[1]) or match[1].endswith(".gguf"):
        return None
    return match[1], match[2] or match[3] or ""


def shard_paths(model: Path) -> list[Path]:
    """All the files of a model, from any one of them, from their folder, or from folder:quant."""
    if os.path.isfile(model):
        beside = [path.name for path in model.parent.glob("*.gguf") if path.is_file()]
        return [model.with_name(name) for name in shards_of(model.name, model.parent, beside)]
    if (found := _in_folder(model)) is None:
        raise FileError(
            f"there is no file {model}. Give the path of a GGUF file or of its folder, or "
            "owner/repository:quant for one on Hugging Face."
        )
    folder, quant = found
    return shard_paths(folder / choose(_files_in(folder), quant, folder))


def choose(files: Collection[str], quant: str, place: object) -> str:
    """A file of the one model that `quant` stands for. As in llama.cpp, any whole part of a name
    will do, so IQ1_S finds UD-IQ1_S unless there is a plain one."""
    if quant in files:
        return quant
    models = _models(files)
    if not models:
        raise FileError(f"{place} holds no GGUF model. Name a folder or repository that does.")
    part = re.compile(rf"(^|[-./]){re.escape(quant)}[-./]" if quant else "", re.IGNORECASE)
    fitting = [name for name, file in models.items() if _quant_of(file).lower() == quant.lower()]
    if not (quant and fitting):
        fitting = [name for name, file in models.items() if part.search(file)]
    if len(fitting) == 1:
        return models[fitting[0]]
    what = f"{len(fitting)} GGUF models" if fitting else "no GGUF model"
    choices = fitting or list(models)
    raise FileError(
        f"{place} holds {what}{f' named {brief(quant)}' if quant else ''}. Put a colon and one of "
        f"these behind its name: {_some(choices, _MOST_MODELS_NAMED)}."
    )


def shards_of(file: str, place: object, files: Collection[str]) -> list[str]:
    """`file` and those that belong with it, which must all be among the `files` of that place."""
    if _PIECE.search(file):
        raise FileError(
            f"{place}/{file} is one piece of a file. Join the pieces with cat, in their order."
        )
    match = _SHARD.fullmatch(file)
    if match is None:
        return [file]
    stem, count = match.groups()
    shards = [f"{stem}-{number + 1:05}-of-{count}.gguf" for number in range(int(count))]
    if missing := sorted({*shards} - {*files}):
        raise FileError(
            f"{place} lacks {_some(missing, _MOST_SHARDS_NAMED)}. Put all {len(shards)} shards in "
            "one folder."
        )
    return shards or [file]


def _in_folder(model: Path) -> tuple[Path, str] | None:
    if os.path.isdir(model):
        return model, ""
    folder, _, quant = str(model).rpartition(":")
    return (Path(folder), quant) if os.path.isdir(folder) else None


def _files_in(folder: Path) -> list[str]:
    """A published repository has a subfolder for each large model."""
    paths = [*folder.glob("*.gguf*"), *folder.glob("*/*.gguf*")]
    return [str(path.relative_to(folder)) for path in paths if path.is_file()]


def _models(files: Iterable[str]) -> dict[str, str]:
    """The first file of each model, under its quant, or under itself where that is ambiguous."""
    firsts: dict[str, str] = {}
    for file in sorted(files):
        whole = _PIECE.sub("", file)
        # A model can be named after the importance matrix that it was made with.
        is_matrix = "imatrix" in Path(file).name and not _quant_of(Path(file).name)
        if whole.endswith(".gguf") and not _NOT_A_MODEL.search(file) and not is_matrix:
            firsts.setdefault(_SHARD.sub(r"\1-of-\2", whole), file)
    # Inside a name, a draft's word can also describe a model, so it counts only beside a plain one.
    plain = [file for file in firsts.values() if not _DRAFT.search(Path(file).name)]
    quants = {file: _quant_of(file) for file in plain or firsts.values()}
    uses = Counter(map(str.lower, quants.values()))
    return {q if q and uses[q.lower()] == 1 else file: file for file, q in quants.items()}


def _quant_of(file: str) -> str:
    return ["", *(match[0] for match in _QUANT.finditer(file))][-1]


def _some(names: list[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
