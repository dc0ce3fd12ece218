"""The `ep_plugin` entry of the engine's configuration."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import msgspec.inspect

from ep_plugin.errors import LoadError

KEY = "ep_plugin"
LL_MAX_TOKENS = 512  # unless the option or a profile says otherwise

logger = logging.getLogger(__name__)

_ADDRESS = re.compile(
    r"((\[(?P<v6>[\w.%]*:[\w:.%]*)\]|(?P<host>[\w.-]+)):)?(?P<port>\d{1,5})", re.ASCII
)

Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=7 * 86400)]


class PhaseGeometry(msgspec.Struct, frozen=True):
    blocks: Positive | None = None
    rdma_blocks: Positive | None = None
    warps: Positive | None = None


class Geometry(msgspec.Struct, frozen=True):
    num_qp: Positive | None = None
    dispatch: PhaseGeometry = PhaseGeometry()
    combine: PhaseGeometry = PhaseGeometry()

    @property
    def needs_rdma(self) -> bool:
        return bool(self.num_qp or self.dispatch.rdma_blocks or self.combine.rdma_blocks)


class Metrics(msgspec.Struct, frozen=True):
    enabled: bool = True
    port: int | str | None = None
    per_layer: bool = False
    per_expert: bool = False

    @property
    def address(self) -> tuple[str, int] | None:
        """Where `port` listens."""
        if self.port is None:
            return None
        found = _ADDRESS.fullmatch(str(self.port))
        if found is None or not 0 < int(found["port"]) < 2**16:
            raise LoadError(
                f"{KEY}.metrics.port = {_show(self.port)} is not valid. Give a port from 1 to "
                '65535, which listens on loopback, or an address too: "0.0.0.0:9400", "[::]:9400".'
            )
        return found["v6"] or found["host"] or "127.0.0.1", int(found["port"])


class Options(msgspec.Struct, frozen=True):
    enabled: bool = True
    transport: Literal["auto", "local", "peer", "collective", "mori"] = "auto"
    wire: Literal["auto", "bf16", "fp8"] = "auto"
    family: Literal["auto", "ll", "ht"] = "auto"
    ll_max_tokens: Positive | None = None
    experts: Literal["auto", "plugin", "engine"] = "auto"
    grouped_mmid: Literal["auto", "on", "off"] = "auto"
    profile: str | None = None
    require_profile: bool = False
    geometry: Geometry | None = None
    timeout_s: Seconds = 30.0
    stall_timeout_s: Seconds | None = None  # None follows the engine's own limits
    startup_timeout_s: Seconds | None = None
    allow_untested: bool = False
    metrics: Metrics | bool = True

    @property
    def metrics_settings(self) -> Metrics:
        return Metrics(self.metrics) if isinstance(self.metrics, bool) else self.metrics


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
            f"{KEY} is {_show(given)}. Give an object of options such as {{}}, or true or false."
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
            form = _right_form(rest, value) or _show({KEY: {rest: value}})
            raise LoadError(f"{_show(key)} is not read, as options are nested. Write {form}.")
        if names_us and KEY in config:
            raise LoadError(f'{_show(key)} is not read. Move what it holds into "{KEY}".')
        if KEY not in config and _nearest(str(key), [KEY]):
            logger.warning(
                'ep-plugin is off: the key that turns it on is "%s", not %s.', KEY, _show(key)
            )
        elif KEY not in config and isinstance(value, dict) and KEY in value:
            logger.warning(
                'ep-plugin is off: "%s" belongs at the top, and not inside %s.', KEY, _show(key)
            )
        elif KEY in config and _spelling(str(key)) in Options.__struct_fields__:
            if isinstance(ours, dict) and key in ours:
                continue
            raise LoadError(
                f'{_show(key)} is beside "{KEY}", where it is not read. Write '
                f"{_right_form(str(key), value)}. If it is another plugin's, give ours too."
            )
        elif KEY in config and (meant := _right_form(str(key), value)):
            logger.warning("ep-plugin: %s is not read. If it is ours, write %s.", _show(key), meant)


def _right_form(name: str, value: object) -> str | None:
    """The flag with `value` in the option that `name` most likely means."""
    paths = list(_paths(msgspec.inspect.type_info(Options)))
    ends = {".".join(path[n:]): path for path in reversed(paths) for n in range(len(path))}
    ends |= {".".join(path): path for path in paths}
    if (found := _nearest(name, list(ends))) is None:
        return None
    for part in reversed(ends[found]):
        value = {part: value}
    return _show({KEY: value})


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
    if isinstance(expected, msgspec.inspect.UnionType):
        for member in expected.types:
            _check_names(given, member, path)
    elif isinstance(expected, msgspec.inspect.LiteralType) and given not in expected.values:
        choices = ", ".join(map(_show, expected.values))
        raise LoadError(f"{path} = {_show(given)} is not valid. The values are {choices}.")
    elif isinstance(expected, msgspec.inspect.StructType) and isinstance(given, dict):
        fields = {field.name: field.type for field in expected.fields}
        for name, value in given.items():
            if name not in fields:
                within = f"{path}.{name}".removeprefix(f"{KEY}.")
                form = _right_form(within, value) or _right_form(str(name), value)
                raise LoadError(
                    f"{path} has no key {_show(name)}. Its keys are {', '.join(fields)}."
                    + (f" Did you mean {form}?" if form else "")
                )
            _check_names(value, fields[name], f"{path}.{name}")


def _show(value: object) -> str:
    return json.dumps(value, default=repr)
