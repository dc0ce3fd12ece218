"""The `ep_plugin` entry of the engine's configuration."""

import json
import logging
import re
from typing import Annotated, Literal

import msgspec
import msgspec.inspect

from ep_plugin.errors import LoadError

KEY = "ep_plugin"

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
    ll_max_tokens: Positive = 512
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
    if KEY not in config:
        for name in config:
            if re.fullmatch(r"ep.?plugins?", str(name), re.IGNORECASE):
                logger.warning(
                    'ep-plugin is off: the key that turns it on is "%s", not "%s".', KEY, name
                )
        return None
    given = config[KEY]
    if isinstance(given, bool):
        return Options() if given else None
    if not isinstance(given, dict):
        raise LoadError(
            f"{KEY} is {_show(given)}. Give an object of options such as {{}}, or true or false."
        )
    if given.get("enabled") is False:
        return None  # the off switch works whatever else is written beside it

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
                raise LoadError(
                    f"{path} has no key {_show(name)}. Its keys are {', '.join(fields)}."
                )
            _check_names(value, fields[name], f"{path}.{name}")


def _show(value: object) -> str:
    return json.dumps(value, default=repr)
