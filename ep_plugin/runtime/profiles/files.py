"""Reads and writes profiles. Nothing leaves here that has not been checked."""

import hashlib
import json
import stat
from pathlib import Path
from typing import Any

import msgspec

from ep_plugin.errors import LoadError
from ep_plugin.runtime.profiles.validation import find_flaws
from ep_plugin.text import printable
from ep_plugin.tuning.profile import FORMAT_VERSION, Profile
from ep_plugin.tuning.table import table_path

MAX_BYTES = 16 << 20


class _DuplicateKey:
    """Stands for the value of a key that is given twice, so that msgspec says where it is."""


def shipped_profiles() -> dict[str, Path]:
    table = table_path()
    return {path.stem: path for path in sorted(table.parent.glob("*.json")) if path != table}


def profile_path(name_or_path: str | Path) -> Path:
    """A shipped profile's name wins over a file of that name, which is "./name"."""
    if isinstance(name_or_path, str) and name_or_path in (shipped := shipped_profiles()):
        return shipped[name_or_path]
    return Path(name_or_path).expanduser().absolute()


def load_profile(name_or_path: str | Path) -> Profile:
    try:
        path = profile_path(name_or_path)
        if (path / "profile.json").is_file():
            raise OSError(0, "it is a folder, and the profile is its profile.json")
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe would be waited for
            raise OSError(0, "it is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        where = "" if Path(name_or_path).is_absolute() else f" from {Path.cwd()}"
        shipped = ", ".join(shipped_profiles())
        raise LoadError(
            f'profile "{printable(str(name_or_path))}" cannot be read{where} ({cause}). Give the '
            f"path of a profile, or the name of a shipped one: {shipped}."
        ) from None
    return _decode(data, f"profile {printable(str(path))}")


def encode_profile(profile: Profile) -> bytes:
    """Raises LoadError for one that would not load."""
    data = f"{json.dumps(_without_nulls(msgspec.to_builtins(profile)), indent=2)}\n".encode()
    _decode(data, f"profile {profile.name}")
    return data


def digest(profile: Profile) -> str:
    """Of the content, however the file is laid out."""
    return hashlib.sha256(msgspec.json.encode(profile)).hexdigest()[:16]


def _decode(data: bytes, what: str) -> Profile:
    if len(data) > MAX_BYTES:
        raise LoadError(f"{what} is too large, at over {MAX_BYTES >> 20} MB. Is it the right file?")
    try:
        document = json.loads(data, object_pairs_hook=_mark_duplicates)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise LoadError(
            f"{what} is truncated or not JSON ({cause}). Copy it again, or fix it."
        ) from None

    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is int and version != FORMAT_VERSION:
        fix = "Upgrade ep-plugin, or tune again" if version > FORMAT_VERSION else "Tune again"
        raise LoadError(
            f"{what}: `format_version` is {version}, and this release reads {FORMAT_VERSION}. "
            f"{fix}."
        )
    try:
        profile = msgspec.convert(document, Profile)
        digest(profile)  # JSON can spell half a character, which cannot be printed
    except (msgspec.ValidationError, UnicodeError) as error:
        message = printable(str(error)).replace("`$.", "`")
        if _DuplicateKey.__name__ in message:
            message = f"duplicate key {message.rpartition(' - ')[2]}"
        raise LoadError(f"{what}: {message}. Fix that, or tune again.") from None
    for field, problem in find_flaws(profile):
        raise LoadError(f"{what}: `{field}` {problem}. Fix that, or tune again.")
    return profile


def _mark_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        fields[name] = _DuplicateKey() if name in fields else value
    return fields


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value
