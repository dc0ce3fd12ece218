import json
import shlex

import pytest

from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options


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


@pytest.mark.parametrize("key", ["ep-plugin", "EP_PLUGIN", "ep_plugins", "epplugin", "ep_plugn"])
def test_a_misspelt_key_is_pointed_out(caplog, key):
    assert read_options({key: {}}) is None
    assert f'is "ep_plugin", not "{key}"' in caplog.text


def test_the_key_inside_another_is_pointed_out(caplog):
    assert read_options({"additional_config": {"ep_plugin": {}}}) is None
    assert 'belongs at the top, and not inside "additional_config"' in caplog.text


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"ep_plugin.timeout_s": 600}, {"timeout_s": 600}),
        ({"ep_plugin": {}, "ep-plugin.metrics.port": 9400}, {"metrics": {"port": 9400}}),
        ({"ep_plugin": True, "timeout_s": 600}, {"timeout_s": 600}),
        ({"ep_plugin": None, "transport": "peer"}, {"transport": "peer"}),  # YAML, not indented
        ({"ep_plugin": {}, "ll-max-tokens": 8}, {"ll_max_tokens": 8}),
        ({"ep_plugin": {"timeout": 600}}, {"timeout_s": 600}),
        ({"ep_plugin": {"Timeout-S": 600}}, {"timeout_s": 600}),
        ({"ep_plugin": {"metrics.port": 9400}}, {"metrics": {"port": 9400}}),
        ({"ep_plugin": {"port": 9400}}, {"metrics": {"port": 9400}}),
        ({"ep_plugin": {"num_qp": 4}}, {"geometry": {"num_qp": 4}}),
        ({"ep_plugin": {"metrics": {"wire": "fp8"}}}, {"wire": "fp8"}),
        (
            {"ep_plugin": {"geometry": {"combine": {"block": 4}}}},
            {"geometry": {"combine": {"blocks": 4}}},
        ),
    ],
)
def test_a_misplaced_option_gets_the_right_form(config, meant):
    with pytest.raises(LoadError) as error:
        read_options(config)
    assert json.dumps({"ep_plugin": meant}) in str(error.value)
    assert read_options({"ep_plugin": meant}) != Options()


def test_an_option_joined_to_our_name_gets_the_right_form():
    with pytest.raises(LoadError, match=r'Write \{"ep_plugin": \{"timeout_s": 600\}\}'):
        read_options({"ep_plugin_timeout_s": 600})


@pytest.mark.parametrize("key", ["metrics.port", "per_layer", "num_qp", "stall_timeout"])
def test_a_key_that_may_be_ours_or_anothers_is_pointed_out(caplog, key):
    assert read_options({"ep_plugin": {}, key: 1}) == Options()
    assert f'"{key}" is not read. If it is ours, write {{"ep_plugin"' in caplog.text


def test_options_under_a_second_spelling_are_not_dropped():
    with pytest.raises(LoadError, match='"ep-plugin" is not read'):
        read_options({"ep_plugin": {}, "ep-plugin": {"timeout_s": 600}})


def test_the_keys_of_others_are_left_alone(caplog):
    theirs = {"dp_plugin": {}, "decode_backend": "auto", "my.key": 1, "profile": "theirs"}
    assert read_options({"ep_plugin": {"profile": None}} | theirs) == Options()
    assert read_options({"ep_plugin": False, "timeout_s": 600}) is None
    assert read_options({"timeout_s": 600}) is None
    assert not caplog.text


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("grouped_mmid: off", Options(grouped_mmid="off")),
        ("grouped_mmid: On", Options(grouped_mmid="on")),
        ("grouped_mmid: no", Options(grouped_mmid="off")),
        ("metrics: off", Options(metrics=False)),
        ("enabled: off", None),
        ("--additional-config.ep_plugin true", Options()),
        ("--additional-config.ep_plugin.timeout_s 600", Options(timeout_s=600)),
        ("--additional_config.ep_plugin.grouped_mmid=off", Options(grouped_mmid="off")),
        ("--additional-config.ep_plugin.ll_max_tokens 1K", Options(ll_max_tokens=1024)),
    ],
)
def test_yaml_and_dotted_flags_through_vllms_parser(tmp_path, typed, wanted):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, words = FlexibleArgumentParser(), shlex.split(typed)
    parser.add_argument("--additional-config", type=json.loads)
    if not typed.startswith("--"):
        (tmp_path / "serve.yaml").write_text(f"additional-config:\n  ep_plugin:\n    {typed}\n")
        words = parser.load_config_file(str(tmp_path / "serve.yaml"))
    assert read_options(parser.parse_args(words).additional_config) == wanted


def test_every_option_can_be_written_out_with_its_default():
    written = {
        "transport": "auto", "wire": "auto", "family": "auto", "ll_max_tokens": None,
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
        ({"wire": "int4"}, 'wire = "int4" is not valid. The values are "auto", "bf16", "fp4"'),
        ({"wire": ["bf16"]}, "is not valid"),
        ({"metrics": {"prot": 1}}, 'ep_plugin.metrics has no key "prot"'),
        ({"geometry": {"combine": {"block": 1}}}, "Its keys are blocks, warps, rdma_blocks"),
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
