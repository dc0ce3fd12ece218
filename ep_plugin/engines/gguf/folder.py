"""Writes what an engine expects in a model's folder, which a GGUF keeps in its metadata."""

import hashlib
import json
import tempfile
from pathlib import Path

from ep_plugin.engines.gguf.checkpoint import Checkpoint
from ep_plugin.engines.gguf.config import model_config
from ep_plugin.engines.gguf.tokenizer import build_tokenizer


def write_model_folder(checkpoint: Checkpoint, cache: Path, config: bool, tokenizer: bool) -> Path:
    """A folder in `cache` that is named after its content, so servers can start side by side.

    The tensors' formats count as content: compiled graphs depend on them, and vLLM keeps those
    under the model's path.
    """
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        draft = Path(scratch)
        formats = {name: tensor.format for name, tensor in checkpoint.tensors.items()}
        (draft / "formats.json").write_text(json.dumps(formats, indent=1, sort_keys=True))
        if config:
            (draft / "config.json").write_text(json.dumps(model_config(checkpoint), indent=1))
        if tokenizer:
            build_tokenizer(checkpoint.metadata).save_pretrained(draft)

        files = sorted(draft.iterdir())
        folder = cache / hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        for file in files:
            file.replace(folder / file.name)
    return folder
