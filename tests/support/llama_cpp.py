"""Runs llama.cpp's own programs."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

from support.toolchains import run


def need(program):
    hint = "integration/toolchains/conda_tools.sh installs it"
    return shutil.which(program) or pytest.skip(f"no {program}; {hint}")


def quantize(source, target, kind="Q4_K_M", **tensor_types):
    options = [
        word for name, t in tensor_types.items() for word in ("--tensor-type", f"{name}={t}")
    ]
    run(need("llama-quantize"), *options, source, target, kind, "2", cwd=target.parent)
    return target


def split(source, folder, tensors_each):
    """The shards."""
    folder.mkdir()
    program = need("llama-gguf-split")
    run(program, "--split-max-tensors", str(tensors_each), source, folder / "model", cwd=folder)
    return sorted(folder.glob("*.gguf"))


def tokenize(model, text, folder):
    (folder / "text").write_bytes(text.encode())
    options = ["--ids", "--no-escape", "--log-disable", "-f", "text"]
    return json.loads(run(need("llama-tokenize"), "-m", model, *options, cwd=folder))


def stop_tokens(model):
    """Those that end an answer, as its log lists them."""
    command = [need("llama-tokenize"), "-m", model, "-p", "x"]
    log = subprocess.run(command, capture_output=True, check=True, errors="replace").stderr
    return {int(token) for token in re.findall(r"EOG token += (\d+)", log)}


def last_logits(model, text, folder):
    """The text's tokens, and the logits that follow them."""
    options = ["--save-logits", "--logits-output-dir", folder, "-t", "1", "-c", "256", "-fa", "off"]
    run(
        need("llama-debug"),
        "-m",
        model,
        "-p",
        text,
        *options,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        cwd=folder,
    )
    tokens = np.fromfile(folder / f"llamacpp-{model.stem}-tokens.bin", np.int32)
    logits = np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)
    return torch.from_numpy(tokens).long(), torch.from_numpy(logits)
