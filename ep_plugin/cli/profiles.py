"""`ep-plugin profiles`: its commands. None of them needs torch or a GPU."""

import typer

from ep_plugin.cli.audit import audit
from ep_plugin.cli.profiles_export import export
from ep_plugin.cli.profiles_resolve import resolve
from ep_plugin.cli.profiles_show import list_profiles, show

profiles = typer.Typer(help="Inspect profiles, preview a load, and re-judge evidence.")
profiles.command("list")(list_profiles)
profiles.command()(show)
profiles.command()(resolve)
profiles.command()(export)
profiles.command()(audit)
