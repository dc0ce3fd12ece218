"""How any adapter attaches to its engine: patches, and checks of its interface and its version.

Targets are named as text, so nothing here imports an engine before it is asked to.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.wording import Wording

logger = logging.getLogger(__name__)

# A target as module:qualified name, with its parameters' names where they matter. A module's name
# alone must only exist, and is not imported.
Item = tuple[str, str | None]
Standing = Literal["tested", "untested", "older"]

_CHANGED = (ImportError, AttributeError, TypeError)


class Patch(NamedTuple):
    target: str  # as module:qualified name
    parameters: str | None = None  # where we depend on them

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]

    def wrap(self, around: Callable[..., Any], on: object = None) -> None:
        """around(stock, *its arguments) runs in its place: on that object, or else in the whole
        process, where a second call changes nothing."""
        owner = self._owner() if on is None else on
        stock = getattr(owner, self.name)
        if on is None and hasattr(stock, "wrapped_by_ep_plugin"):
            return
        wrapper: Any = wraps(stock)(lambda *args, **kwargs: around(stock, *args, **kwargs))
        wrapper.wrapped_by_ep_plugin = True
        is_static = isinstance(inspect.getattr_static(owner, self.name, None), staticmethod)
        self.replace(staticmethod(wrapper) if is_static else wrapper, owner)
        # Ray's class for an actor has its own copy of each method that it inherits.
        for heir in _heirs(owner) if on is None and isinstance(owner, type) else ():
            if inspect.unwrap(vars(heir).get(self.name, heir)) is inspect.unwrap(stock):
                self.wrap(around, heir)

    def wrap_if_loaded(self, around: Callable[..., Any]) -> None:
        """For before the flag is known, when nothing may be imported and nothing may fail."""
        if self.module in sys.modules:
            with suppress(AttributeError):  # which the check reports, if the flag is on
                self.wrap(around)

    def replace(self, value: object, on: object = None) -> None:
        setattr(self._owner() if on is None else on, self.name, value)

    def _owner(self) -> object:
        return resolve_name(f"{self.module}:{self.target.partition(':')[2].rpartition('.')[0]}")


def _heirs(kind: type[object]) -> list[type]:
    return [heir for child in kind.__subclasses__() for heir in (child, *_heirs(child))]


def patches_among(values: Iterable[object]) -> list[Patch]:
    """Those that have a target to check, also from within lists and the keys of dicts."""
    groups = (value if isinstance(value, list | dict) else [value] for value in values)
    return [
        patch for group in groups for patch in group if isinstance(patch, Patch) and patch.module
    ]


def changes(interface: Iterable[Item]) -> list[str]:
    """What is not as described, each cause once."""
    found = []
    for target, parameters in interface:
        try:
            _check(target, parameters)
        except _CHANGED as error:
            found.append(str(error))
    return list(dict.fromkeys(found))


def _check(target: str, parameters: str | None) -> None:
    if ":" not in target:
        if find_spec(target) is None:
            raise ImportError(f"there is no module {target}")
        return
    found = resolve_name(target)
    if parameters is not None:
        # Ray adds a parameter to the signatures of an actor's methods, and of those it inherits.
        actual = [name for name in inspect.signature(found).parameters if name != "_ray_trace_ctx"]
        if actual != parameters.split():
            raise TypeError(f"{target.partition(':')[2]} now takes ({', '.join(actual)})")


class Seam(NamedTuple):
    """An engine, and the rule for which of its releases load.

    A changed interface could give wrong tokens and no error, so no option waives that check.
    """

    wording: Wording
    version_target: str  # such as "vllm:__version__"
    series: tuple[str, ...]  # the tested ones, oldest first

    @property
    def version(self) -> str:
        return str(resolve_name(self.version_target))

    @property
    def tested(self) -> str:
        return " or ".join(self.series)

    @property
    def standing(self) -> Standing:
        """A nightly build is numbered after the release before it, and may hold the next one's
        code. A tree without tags calls itself 0.0.0, 0.1.dev1 or dev, which tells nothing."""
        public = self.version.partition("+")[0]
        series = _series(public)
        if not series or re.match(r"0\.0\b|0\.1\.dev", public):
            return "untested"
        if series < _series(self.series[0]):
            return "older"
        is_tested = series in map(_series, self.series) and "dev" not in public
        return "tested" if is_tested else "untested"

    @property
    def untested(self) -> str:
        engine = self.wording.engine
        return (
            f"{engine} {self.version} is untested with this release, which is for {engine} "
            f"{self.tested}"
        )

    def warn_if_untested(self) -> None:
        """For the one process that reads the command line, so that a server says it once."""
        if self.standing == "untested":
            _warn_once(
                f"ep-plugin: {self.untested}. It loads if its interface is unchanged and the "
                "self-check passes."
            )

    @contextmanager
    def known(self, options: Options, interface: Iterable[Item]) -> Iterator[None]:
        """Checks the version and the interface, and blames the engine for what then fails."""
        self._refuse_older(options)
        self.check(options, interface)
        with self.blaming(options):
            yield

    def check(self, options: Options, interface: Iterable[Item]) -> None:
        if changed := changes(interface):
            raise self._changed(options, changed)

    @contextmanager
    def blaming(self, options: Options) -> Iterator[None]:
        """For code that imports from the engine, or patches it."""
        try:
            yield
        except _CHANGED as error:
            raise self._changed(options, [str(error)]) from error

    def _refuse_older(self, options: Options) -> None:
        if self.standing == "older" and not options.allow_untested:
            raise LoadError(f'{self.untested}. Install that, or set "allow_untested": true.')

    def _changed(self, options: Options, changed: list[str]) -> LoadError:
        self._refuse_older(options)
        engine = self.wording.engine
        return LoadError(
            f"{engine} {self.version} has changed the interface that the plugin attaches to: "
            f"{'; '.join(changed)}. Install {engine} {self.tested}, or {self.wording.turn_off}."
        )


def _series(version: str) -> tuple[int, ...]:
    match = re.match(r"v?(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
