import pytest

from ep_plugin.errors import LoadError
from ep_plugin.options import Options, read_options


@pytest.mark.parametrize("value", [{}, True, {"enabled": True}])
def test_the_key_turns_the_plugin_on(value):
    assert read_options({"ep_plugin": value, "other": 1}) == Options()


@pytest.mark.parametrize(
    "config",
    [None, {}, {"other": {}}, {"ep_plugin": False}, {"ep_plugin": {"enabled": False, "typo": 1}}],
)
def test_off(config, caplog):
    assert read_options(config) is None
    assert not caplog.text


def test_a_misspelt_key_is_pointed_out(caplog):
    assert read_options({"ep-plugin": {}}) is None
    assert 'is "ep_plugin", not "ep-plugin"' in caplog.text


def test_every_option_can_be_written_out_with_its_default():
    written = {
        "transport": "auto", "wire": "auto", "family": "auto", "ll_max_tokens": 512,
        "experts": "auto", "grouped_mmid": "auto", "profile": None, "require_profile": False,
        "geometry": None, "timeout_s": 30, "stall_timeout_s": None, "startup_timeout_s": None,
        "allow_untested": False, "metrics": True,
    }  # fmt: skip
    assert read_options({"ep_plugin": written}) == Options()


@pytest.mark.parametrize(
    ("metrics", "enabled"),
    [({}, True), ({"per_layer": False}, True), (False, False), ({"enabled": False}, False)],
)
def test_metrics(metrics, enabled):
    assert read_options({"ep_plugin": {"metrics": metrics}}).metrics_settings.enabled == enabled


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("yes", 'ep_plugin is "yes". Give an object'),
        (None, "ep_plugin is null"),
        ({"transprot": "peer"}, 'no key "transprot". Its keys are enabled, transport, wire'),
        ({"wire": "int4"}, 'wire = "int4" is not valid. The values are "auto", "bf16", "fp8"'),
        ({"wire": ["bf16"]}, "is not valid"),
        ({"metrics": {"prot": 1}}, 'ep_plugin.metrics has no key "prot"'),
        ({"geometry": {"combine": {"block": 1}}}, "Its keys are blocks, rdma_blocks, warps"),
        ({"geometry": {"combine": {"warps": 0}}}, ">= 1 - at `ep_plugin.geometry.combine.warps`"),
        ({"timeout_s": "30"}, "got `str` - at `ep_plugin.timeout_s`"),
        ({"timeout_s": 0}, "ep_plugin.timeout_s"),
        ({"timeout_s": float("nan")}, "ep_plugin.timeout_s"),
        ({"enabled": "false"}, "ep_plugin.enabled"),
        ({"profile": 1}, "got `int` - at `ep_plugin.profile`"),
        ({"require_profile": True}, "require_profile is set without a profile"),
        ({"metrics": "off"}, "Expected `true | false | object`, got `str`"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(LoadError) as error:
        read_options({"ep_plugin": given})
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("port", "address"),
    [
        (None, None), (9400, ("127.0.0.1", 9400)), ("9400", ("127.0.0.1", 9400)),
        ("0.0.0.0:9400", ("0.0.0.0", 9400)), ("[::]:1", ("::", 1)),
        ("node-1.example:65535", ("node-1.example", 65535)),
    ],
)  # fmt: skip
def test_the_port_is_on_loopback_unless_an_address_is_given(port, address):
    options = read_options({"ep_plugin": {"metrics": {"port": port}}})
    assert options.metrics_settings.address == address


@pytest.mark.parametrize(
    "port", [0, -1, 65536, "", ":9400", "0.0.0.0", "::1:80", "http://a:1", "1\n"]
)
def test_a_bad_port_is_refused(port):
    with pytest.raises(LoadError, match=r"ep_plugin.metrics.port = .* is not valid. Give a port"):
        read_options({"ep_plugin": {"metrics": {"port": port}}})
