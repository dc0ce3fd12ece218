"""Keeps what is private out of the report, by letting through only what is known to be public.

An error can quote anything, so a word stays only if the plugin's own source has that very word.
"""

import builtins
import os
import re
import socket
from functools import cache
from pathlib import Path

import psutil

from ep_plugin.tools.doctor.command import secrets_of

HIDDEN = "***"

# Only these are reported, and their values are filtered like any text.
VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_MAX_HW_QUEUES"),
    *("HSA_ENABLE_IPC_MODE_LEGACY", "HSA_NO_SCRATCH_RECLAIM", "HSA_OVERRIDE_GFX_VERSION"),
    *("HSA_XNACK", "HIP_FORCE_DEV_KERNARG", "EP_PLUGIN_HOPPER", "VLLM_ROCM_USE_AITER"),
    *("MORI_EP_DISP_GEOM", "MORI_EP_COMB_GEOM"),
)

# What drivers, compilers and Python say of a fault. As part of the source, these words are known.
_OF_FAULTS = """
    Memory access fault by GPU Agent handle Reason Page not present or supervisor privilege Write
    read-only HW Exception Hang reset Queue aborting Callback ECC HIP CUDA error illegal instruction
    invalid device function configuration argument pointer ordinal unspecified launch failure image
    available execution encountered misaligned address device-side assert triggered Assertion
    out of resource Required Hardware limit Reducing PassManager::run LLVM Cannot select intrinsic
    Unsupported conversion legalize operation Segmentation Aborted Bus Killed Floating terminate
    called throwing instance undefined symbol No such Permission denied space unexpected keyword
    attribute positional module named object Tried allocate ninja subcommand hipcc clang baton
    CompilationError OutOfResources AcceleratorError CalledProcessError DistBackendError unpack
"""
_WORD = re.compile(r"""[^\s()\[\]{}<>,;='"`]+""")
_PUBLIC = re.compile(
    r"-?\d{1,6}(\.\d{1,4})?(e[+-]\d+)?%?|\d{1,2}\.\d{1,2}\.\d{1,2}|sm_\d+|gfx\d+[a-z]?"
    r"|HSA_STATUS_[A-Z_]+|(hip|cuda)Error[A-Za-z]+|SIG[A-Z]{3,4}"
)
_LINE_NUMBER = re.compile(r"(?<=\.py):\d{1,4}$")
_RELEASE = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}(-dirty)?")
_BUILD = re.compile(r"cpu|(cu|rocm)?\d+|(g|git)?[0-9a-f]{7,10}")


@cache
def public(text: str) -> str:
    """With a mark in place of each word that is not known, and of each run of them."""
    filtered = _WORD.sub(lambda word: word[0] if _is_public(word[0]) else HIDDEN, text)
    return re.sub(r"\*\*\*( \*\*\*)+", HIDDEN, filtered)


def public_version(version: str) -> str:
    """Without what a company's own build may have added, such as its name."""
    if _COMMIT.fullmatch(version):
        return version
    release, (_, _, local) = _RELEASE.match(version), version.partition("+")
    build = ".".join(filter(_BUILD.fullmatch, local.split(".")))
    return f"{release[0]}{build and '+'}{build}" if release else HIDDEN


def _is_public(word: str) -> bool:
    if _bare(word) in _own_names():
        return False
    is_known = _LINE_NUMBER.sub("", _bare(word)) in _known_words()
    return is_known or bool(_PUBLIC.fullmatch(word.rstrip(".:")))


@cache
def _known_words() -> frozenset[str]:
    sources = list(Path(__file__).parents[2].rglob("*.py"))
    words = {word for source in sources for word in _WORD.findall(source.read_text("utf-8"))}
    plain = (_bare(word) for word in words if not re.search(r"[/@\\]|\d\.\d+\.\d+\.\d|::\d", word))
    return frozenset((*plain, *(source.name for source in sources), *map(_bare, dir(builtins))))


@cache
def _own_names() -> frozenset[str]:
    """A host, a user or a password may have a name that is also a word."""
    host = socket.gethostname()
    names = [host, host.partition(".")[0], psutil.Process().username(), *secrets_of(os.environ)]
    return frozenset(_bare(word) for name in names for word in _WORD.findall(name))


def _bare(word: str) -> str:
    return word.rstrip(".:!?").lower()
