"""The versions of installed packages."""

from contextlib import suppress
from importlib import metadata


def version_of(*distributions: str) -> str | None:
    """Of the first that is installed."""
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def installed_version() -> str:
    return version_of("ep-plugin") or "(not installed)"
