"""What an engine expects in a model's folder, and a GGUF keeps in its metadata."""

import hashlib
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.tokenizer import tokenizer_files
from ep_plugin.errors import LoadError


@dataclass
class ModelFolder:
    """It is written again wherever it is unpickled, so a worker on another host finds it too."""

    path: Path
    files: dict[str, bytes] = field(repr=False)
    cache_setting: str  # the name of what moves the cache, for a message

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.write()

    def write(self) -> None:
        """Each file appears whole, so servers and workers can start side by side."""
        try:
            for name, content in self.files.items():
                target = self.path / name
                if not (target.is_file() and target.read_bytes() == content):
                    self.path.mkdir(parents=True, exist_ok=True)
                    with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                        Path(scratch, name).write_bytes(content)
                        Path(scratch, name).replace(target)
        except OSError as error:
            raise LoadError(
                f"{self.path.parent} cannot be written: {error.strerror}. Set {self.cache_setting} "
                "to a folder that every host can write."
            ) from None


def write_model_folder(
    checkpoint: Checkpoint,
    cache: Path,
    config: dict[str, Any],
    generation: dict[str, Any],
    tokenizer: bool,
    cache_setting: str = "the cache",
) -> ModelFolder:
    """A folder in `cache` that is named after its content.

    The tensors' formats count as content: compiled graphs depend on them, and an engine keeps those
    under the model's path.
    """
    formats = {name: tensor.format for name, tensor in sorted(checkpoint.tensors.items())}
    contents = {"formats": formats, "config": config, "generation_config": generation}
    files = {f"{name}.json": json.dumps(c, indent=1).encode() for name, c in contents.items()}
    if tokenizer:
        files |= {name: t.encode() for name, t in tokenizer_files(checkpoint.metadata).items()}
    name = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    folder = ModelFolder(cache.absolute() / name, files, cache_setting)
    folder.write()
    return folder
