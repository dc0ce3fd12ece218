"""The image of a profile's gains."""

import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from PIL import Image

from ep_plugin.errors import InputError
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.tuner.plot import MAX_PANELS, draw, plot_profile, why_no_plot
from ep_plugin.tuning.profile import Entry, ExpertEntry, LaunchRange, Profile, Provenance, TileRange
from ep_plugin.tuning.settings import Key

KEY = Key("NVIDIA H100", "peer", 2, 1, 2048, 6, 32, "bf16", "ll", 512, ranks_per_gpu=2)


def span(tokens, candidate_us, accepted, kind=LaunchRange):
    times = {"measured_tokens": tokens, "reference_us": 100.0, "candidate_us": candidate_us}
    return kind(min_tokens=tokens, max_tokens=tokens, accepted=accepted, **times)


def profile(*entries):
    provenance = Provenance(measured_by="a $^$ lab")
    return Profile(format_version=1, name="mine", provenance=provenance, entries=entries)


UNTIMED = LaunchRange(min_tokens=65, max_tokens=512, accepted=True)
TILES = ExpertEntry(
    num_experts=64, intermediate=1408, format="dense", ranges=(span(4, 50, True, TileRange),)
)
ENTRY = Entry(
    model="/models/lite",
    key=KEY,
    launches=(span(64, 125, False), span(4, 75, True), UNTIMED),
    experts=(TILES,),
)


def test_gains_are_filled_where_accepted():
    figure = draw(profile(ENTRY))
    launches, tiles = figure.axes
    assert launches.get_title() == "lite\ndispatch + combine: 1 of 2 accepted"
    assert tiles.get_title() == "lite\nexpert tiles, dense: 1 of 1 accepted"
    (dots,) = launches.collections
    assert dots.get_offsets().tolist() == [[4, 25], [64, -25]] and launches.get_xscale() == "log"
    assert [all(face == 1) for face in dots.get_facecolors()] == [False, True]
    assert tiles.collections[0].get_offsets().tolist() == [[4, 50]]
    assert figure.get_suptitle() == "NVIDIA H100, peer transport, 2 ranks (2 sharing one GPU)"
    assert "Measured by a $^$ lab" in figure.get_supxlabel()


def test_other_capacities_get_lines_and_other_hosts_panels():
    entry = replace(ENTRY, experts=())
    keys = [KEY, replace(KEY, capacity=1024), replace(KEY, ranks=4)]
    first, second = draw(profile(*(replace(entry, key=key) for key in keys))).axes
    labels = first.get_legend_handles_labels()[1]
    assert labels == ["bf16, ll, capacity 1024", "bf16, ll, capacity 512"]
    assert "4 ranks" in second.get_title()


def test_the_study_is_whole_credited_and_small(tmp_path):
    study = load_profile("mi308x-thor2-ep16")
    figure = draw(study)
    faces = [f for axes in figure.axes for dots in axes.collections for f in dots.get_facecolors()]
    assert (len(figure.axes), len(faces), sum(any(face < 1) for face in faces)) == (3, 96, 62)
    assert len({line.get_linestyle() for line in figure.axes[0].lines[1:]}) == 4
    caption = " ".join(figure.get_supxlabel().split())
    assert "Measured by AMD" in caption and "ROCm/mori pull request 664" in caption
    plot_profile(study, path := tmp_path / "study.PNG")
    with Image.open(path) as image:
        assert image.format == "PNG" and path.stat().st_size < 100_000


def test_svg(tmp_path):
    plot_profile(profile(ENTRY), path := tmp_path / "plot.svg")
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("error")  # matplotlib's would hold the character that has no glyph
def test_a_profiles_words_stay_text_and_leave_room_for_the_panels(tmp_path):
    words = "\x1b[2J\x00$x^$" + "y" * 100_000
    entry = replace(ENTRY, model=words, key=replace(KEY, gpu=words))
    plot_profile(replace(profile(entry), description=words), path := tmp_path / "plot.svg")
    ElementTree.parse(path)
    assert path.read_text().count(r"\x1b[2J\x00$x^$") == 4  # two panels, the title and the caption


def test_what_cannot_be_plotted(tmp_path, monkeypatch):
    many = [replace(ENTRY, model=f"m{n}", experts=()) for n in range(MAX_PANELS + 1)]
    with pytest.raises(InputError, match=f"too large to plot, with {len(many)} panels"):
        plot_profile(profile(*many), tmp_path / "plot.png")
    with pytest.raises(InputError, match=r"\.png or \.svg"):
        plot_profile(profile(ENTRY), tmp_path / "plot.pdf")
    with pytest.raises(InputError, match="nothing to plot"):
        plot_profile(profile(Entry(model="m", key=KEY, launches=(UNTIMED,))), tmp_path / "a.png")
    assert why_no_plot() is None
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InputError, match="`plot` extra") as error:
        plot_profile(profile(ENTRY), tmp_path / "plot.png")
    assert str(error.value) == why_no_plot() and not list(tmp_path.iterdir())
