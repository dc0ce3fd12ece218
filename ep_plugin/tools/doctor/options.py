"""Finds all that is wrong with the plugin's options, where a load stops at the first fault."""

from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any, TypeVar

from ep_plugin.errors import InputError, LoadError
from ep_plugin.options import KEY, Options, show_json
from ep_plugin.runtime import flag
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.doctor.findings import Check, Facts, Findings
from ep_plugin.tuning import Profile

T = TypeVar("T")
Given = dict[str, Any]


def sift(given: Given, attempt: Callable[[Given], T]) -> tuple[T | None, Given, list[str]]:
    """The result, the keys that it was reached with, and each refusal on the way. After one, the
    attempt is repeated without the keys that bear on it. There is no result if none does."""

    def refusal(some: Given) -> tuple[T | None, str | None]:
        try:
            return attempt(some), None
        except (LoadError, InputError) as error:
            return None, error.args[0]

    refusals: list[str] = []
    while True:
        result, message = refusal(given)
        if message is None:
            return result, given, refusals
        refusals.append(message)
        rest = {k: v for k, v in given.items() if refusal(_without(given, k))[1] == message}
        if len(rest) == len(given):
            return None, given, refusals
        given = rest


def to_options(given: Given) -> Options:
    options = flag.read_options({KEY: given})
    assert options is not None  # `enabled` is never false here
    return options


def profile_of(options: Options) -> Profile | None:
    return None if options.profile is None else load_profile(options.profile)


def check_flag(check: Check, configs: list[Any], facts: Facts, good: Given) -> Findings:
    """`configs` has each --additional-config of a command. `good` gets the options that pass."""
    *earlier, last = configs or [{}]
    extra = last if isinstance(last, dict) else {}
    ours = extra.get(KEY, False)
    options = ours if isinstance(ours, dict) else {}
    facts.flag = ours is not False and options.get("enabled") is not False
    if lost := [k for c in earlier if isinstance(c, dict) for k in c if k not in extra]:
        report = check.failed if KEY in lost else check.warning
        yield report(
            f"vLLM reads only the last --additional-config, and drops {_listed(lost)}",
            "Put all keys into one. Its dotted form and a --config file count as others.",
        )
    elif not isinstance(last, dict):
        yield check.failed("--additional-config is no JSON object", "Check its quotes and braces.")
    if not facts.flag and KEY not in lost:
        off = "the command does not turn the plugin on, so what follows is what that would do"
        yield check.warning(off, _how_to_turn_on(extra))

    log = BufferingHandler(1 << 16)
    flag.logger.addHandler(log)
    try:
        outline = extra | {KEY: {}} if options and facts.flag else extra
        # A key beside ours is fine if ours has it too.
        _, _, refusals = sift(
            {k: v for k, v in outline.items() if k not in options}, flag.read_options
        )
    finally:
        flag.logger.removeHandler(log)
    if options.get("enabled") is False:
        options = _without(options, "enabled")
    _, passed, more = sift(options, to_options)
    _, passed, unread = sift(passed, lambda some: profile_of(to_options(some)))
    refusals += more + unread
    good.update(passed)
    for message in dict.fromkeys(record.getMessage() for record in log.buffer):
        yield check.warning(message.removeprefix("ep-plugin: "), "Correct the key.")
    yield from map(check.refused, refusals)
    if facts.flag and not refusals:
        metrics = "on" if to_options(good).metrics_settings.enabled else "off"
        yield check.ok(f"the flag is on, and the plugin's metrics are {metrics}")


def _how_to_turn_on(extra: Given) -> str:
    if KEY in extra:
        return f'Remove the false from "{KEY}" in --additional-config.'
    if extra:
        return (
            f'Add "{KEY}": {{}} inside the --additional-config that it has, beside '
            f"{_listed(list(extra))}. A second one would replace the first."
        )
    return f"Add --additional-config '{show_json({KEY: {}})}'."


def _listed(keys: list[str]) -> str:
    return ", ".join(map(show_json, keys))


def _without(given: Given, key: str) -> Given:
    return {name: value for name, value in given.items() if name != key}
