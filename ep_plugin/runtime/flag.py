"""Reads the options from an engine's configuration, and says what is wrong with them."""

import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import msgspec.inspect

from ep_plugin.errors import LoadError
from ep_plugin.options import KEY, Options, show_json

logger = logging.getLogger(__name__)


def read_options(config: object) -> Options | None:
    """The options in an engine's extra configuration, or None if the plugin is off."""
    if not isinstance(config, dict):
        return None
    given = config.get(KEY)
    if given is False or (isinstance(given, dict) and given.get("enabled") is False):
        return None  # the off switch works whatever else is written beside it
    _check_other_keys(config)
    if KEY not in config:
        return None
    if given is True:
        return Options()
    if not isinstance(given, dict):
        raise LoadError(
            f"{KEY} is {show_json(given)}. "
            f"Give an object of options such as {{}}, or true or false."
        )

    if isinstance(given.get("grouped_mmid"), bool):  # YAML reads on and off as booleans
        given = given | {"grouped_mmid": "on" if given["grouped_mmid"] else "off"}
    _check_names(given, msgspec.inspect.type_info(Options), KEY)
    try:
        options = msgspec.convert(given, Options)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$", f"`{KEY}")
        message = message.replace("Expected `bool", "Expected `true | false")
        raise LoadError(f"bad option. {message}.") from None
    _ = options.metrics_settings.address  # refuses a bad one
    if options.require_profile and options.profile is None:
        raise LoadError(
            f"{KEY}.require_profile is set without a profile. Select one, or leave it out."
        )
    return options


def _check_other_keys(config: dict[Any, object]) -> None:
    """Of the keys beside ours, those that were meant for us. The rest are the engine's or other
    plugins'."""
    ours = config.get(KEY)
    for key, value in config.items():
        if key == KEY:
            continue
        names_us = re.fullmatch(r"ep_?plugins?(?:[._](.+))?", _spelling(str(key)))
        if names_us and (rest := names_us[1]):
            form = _right_form(rest, value) or show_json({KEY: {rest: value}})
            raise LoadError(f"{show_json(key)} is not read, as options are nested. Write {form}.")
        if names_us and KEY in config:
            raise LoadError(f'{show_json(key)} is not read. Move what it holds into "{KEY}".')
        if KEY not in config and _nearest(str(key), [KEY]):
            logger.warning(
                'ep-plugin is off: the key that turns it on is "%s", not %s.', KEY, show_json(key)
            )
        elif KEY not in config and isinstance(value, dict) and KEY in value:
            logger.warning(
                'ep-plugin is off: "%s" belongs at the top, and not inside %s.', KEY, show_json(key)
            )
        elif KEY in config and _spelling(str(key)) in Options.__struct_fields__:
            if isinstance(ours, dict) and key in ours:
                continue
            raise LoadError(
                f'{show_json(key)} is beside "{KEY}", where it is not read. Write '
                f"{_right_form(str(key), value)}. If it is another plugin's, give ours too."
            )
        elif KEY in config and (meant := _right_form(str(key), value)):
            logger.warning(
                "ep-plugin: %s is not read. If it is ours, write %s.", show_json(key), meant
            )


def _right_form(name: str, value: object) -> str | None:
    """The flag with `value` in the option that `name` most likely means."""
    paths = list(_paths(msgspec.inspect.type_info(Options)))
    ends = {".".join(path[n:]): path for path in reversed(paths) for n in range(len(path))}
    ends |= {".".join(path): path for path in paths}
    if (found := _nearest(name, list(ends))) is None:
        return None
    for part in reversed(ends[found]):
        value = {part: value}
    return show_json({KEY: value})


def _paths(expected: msgspec.inspect.Type) -> Iterator[tuple[str, ...]]:
    if isinstance(expected, msgspec.inspect.UnionType):
        for member in expected.types:
            yield from _paths(member)
    elif isinstance(expected, msgspec.inspect.StructType):
        for field in expected.fields:
            yield (field.name,)
            yield from ((field.name, *path) for path in _paths(field.type))


def _nearest(name: str, names: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(_spelling(name), names, 1, cutoff=0.85)), None)


def _spelling(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _check_names(given: object, expected: msgspec.inspect.Type, path: str) -> None:
    """Refuses an unknown key or choice and lists the valid ones, which msgspec's errors do not."""
    if path == f"{KEY}.transport":
        from ep_plugin.transports.registry import option_values  # only with the plugin on

        expected = msgspec.inspect.LiteralType(option_values())
    if isinstance(expected, msgspec.inspect.UnionType):
        for member in expected.types:
            _check_names(given, member, path)
    elif isinstance(expected, msgspec.inspect.LiteralType) and given not in expected.values:
        choices = ", ".join(map(show_json, expected.values))
        raise LoadError(f"{path} = {show_json(given)} is not valid. The values are {choices}.")
    elif isinstance(expected, msgspec.inspect.StructType) and isinstance(given, dict):
        fields = {field.name: field.type for field in expected.fields}
        for name, value in given.items():
            if name not in fields:
                within = f"{path}.{name}".removeprefix(f"{KEY}.")
                form = _right_form(within, value) or _right_form(str(name), value)
                raise LoadError(
                    f"{path} has no key {show_json(name)}. Its keys are {', '.join(fields)}."
                    + (f" Did you mean {form}?" if form else "")
                )
            _check_names(value, fields[name], f"{path}.{name}")
