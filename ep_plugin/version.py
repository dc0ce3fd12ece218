"""The version of this package."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("ep-plugin")
    except metadata.PackageNotFoundError:
        return "(not installed)"
