"""Reads the options from the variable's text."""

import json

from ep_plugin.errors import LoadError
from ep_plugin.options import KEY, Options
from ep_plugin.runtime.flag import read_options

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def read_setting(variable: str, text: str) -> Options | None:
    """None if the plugin is off."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()  # Docker's --env-file keeps a value's quotes
    if text.lower() in (*_ON, *_OFF):
        return read_options({KEY: text.lower() in _ON})
    try:
        given = json.loads(text)
    except ValueError as error:
        raise _bad(variable, text, f"is not JSON ({error})") from None
    if not isinstance(given, dict):
        raise _bad(variable, text, "is not an object of options")
    return read_options(given if KEY in given else {KEY: given})  # the first is vLLM's form


def _bad(variable: str, text: str, flaw: str) -> LoadError:
    return LoadError(
        f"{variable}={text} {flaw}. Write {variable}=1, or options inside single quotes, as in "
        f"""{variable}='{{"timeout_s": 60}}'."""
    )
