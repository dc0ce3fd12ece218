"""The SGLang back end. Without its variable, this module imports and changes nothing."""

import os

VARIABLE = "EP_PLUGIN"


def register() -> None:
    """The `sglang.srt.plugins` entry point, which each of a server's processes runs."""
    if not os.environ.get(VARIABLE):
        return
    try:
        from ep_plugin.engines.sglang.setting import read_setting

        if (options := read_setting(VARIABLE, os.environ[VARIABLE])) is not None:
            from ep_plugin.engines.sglang.patches import SEAM

            with SEAM.blaming(options):
                from ep_plugin.engines.sglang.hooks import install

                install(options)
    except Exception as error:
        # SGLang would log an Exception, and serve without the plugin.
        cause = str(error).removeprefix("ep-plugin: ")
        raise SystemExit(f"ep-plugin: {cause}") from error
