"""The `ep-plugin` command. Nothing here imports torch before a command needs it."""

from ep_plugin.cli.app import main

__all__ = ["main"]
