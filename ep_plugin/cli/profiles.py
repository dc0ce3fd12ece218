"""`ep-plugin profiles`: shows profiles, and previews what a load would choose."""

import typer

from ep_plugin.cli.audit import audit

profiles = typer.Typer(help="Inspect profiles, preview a load, and re-judge evidence.")
profiles.command()(audit)
