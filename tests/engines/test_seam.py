"""The rule for an engine's versions, and the check of its interface, on a made-up engine."""

import logging
import sys
from types import ModuleType

import pytest

from ep_plugin.engines.seam import Seam
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.wording import Wording

SEAM = Seam(Wording(engine="Engine", turn_off="drop the flag"), "made_up:version", ("0.35", "0.36"))
INTERFACE = {"made_up:step": "tokens bound", "made_up:stop": None, "json.tool": None}


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setitem(sys.modules, "made_up", module := ModuleType("made_up"))
    module.version, module.step, module.stop = "0.36.0", lambda tokens, bound: None, print
    return module


def warnings_of_a_load(caplog, monkeypatch, **options):
    monkeypatch.setattr(logging.getLogger("ep_plugin"), "propagate", True)
    for _ in range(2):
        SEAM.warn_if_untested()
        with SEAM.known(Options(**options), INTERFACE.items()):
            pass
    return caplog.messages


@pytest.mark.parametrize(
    "version", ["0.35.0", "0.36.2", "0.36.0rc2", "0.35.1.post1", "0.36.0+rocm710", "0.36.0+dev.cpu"]
)
def test_a_tested_series_loads_in_silence(engine, caplog, monkeypatch, version):
    engine.version = version
    assert warnings_of_a_load(caplog, monkeypatch) == []


@pytest.mark.parametrize(
    "version",
    [
        *("0.37.0", "0.37.0rc1+rocm1010", "0.350.0", "1.0.0"),
        *("0.36.1rc1.dev212+g1a2b3c4d5", "0.35.1.dev7+g1a2b3c4.d20261231"),  # nightly builds
        *("0.1.dev1+g1a2b3c4d5", "0.1.dev20417", "0.0.0.dev0", "0.0.0", "dev"),  # without tags
    ],
)
def test_a_newer_or_unnumbered_build_loads_with_one_warning(engine, caplog, monkeypatch, version):
    engine.version = version
    (warning,) = warnings_of_a_load(caplog, monkeypatch)
    assert f"Engine {version} is untested with this release, which is for Engine 0.35 or" in warning


@pytest.mark.parametrize("version", ["0.34.2", "0.4.0", "0.1.7", "0.34.1rc1.dev400+g1a2b3c4"])
def test_an_older_release_needs_the_option(engine, caplog, monkeypatch, version):
    engine.version = version
    with pytest.raises(LoadError, match=r'is untested .* set "allow_untested": true'):
        warnings_of_a_load(caplog, monkeypatch)
    assert warnings_of_a_load(caplog, monkeypatch, allow_untested=True) == []


@pytest.mark.parametrize("version", ["0.34.0", "0.36.0", "0.37.0"])
def test_every_change_is_named_at_once_and_no_option_waives_it(engine, version):
    engine.version, engine.step = version, lambda bound, tokens: None
    del engine.stop
    moved = dict.fromkeys(["json.moved", "json.gone:first", "json.gone:second"])
    with pytest.raises(LoadError) as refused:
        SEAM.check(Options(allow_untested=True), (INTERFACE | moved).items())
    assert str(refused.value) == (
        f"ep-plugin: Engine {version} has changed the interface that the plugin attaches to: "
        "step now takes (bound, tokens); module 'made_up' has no attribute 'stop'; "
        "there is no module json.moved; No module named 'json.gone'. "
        "Install Engine 0.35 or 0.36, or drop the flag."
    )


def test_an_import_that_fails_is_blamed_on_the_engine(engine):
    with (
        pytest.raises(LoadError, match=r"has changed the interface .*: cannot import name 'Layer'"),
        SEAM.known(Options(), INTERFACE.items()),
    ):
        from made_up import Layer  # noqa: F401
