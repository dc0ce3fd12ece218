"""A profile's gains against the token count, as an image."""

import io
import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ep_plugin.errors import InputError
from ep_plugin.text import printable
from ep_plugin.tools.files import write_atomically
from ep_plugin.tuning.profile import Profile, Range
from ep_plugin.tuning.settings import Key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS, MAX_LINES, MAX_DOTS = 36, 32, 10_000

_COLUMNS = 3
# Marker and dashes tell the lines apart in grey. The colours are Okabe and Ito's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7")
_MARKERS, _DASHES = "os^DvPX", ("-", "--", "-.", ":")


class _Dot(NamedTuple):
    panel: tuple[str, str]  # kind and model
    setup: str
    line: str
    capacity: int
    tokens: int
    gain: float
    accepted: bool


def why_no_plot() -> str | None:
    if find_spec("matplotlib") is None:
        return "a plot needs matplotlib. Install it, or ep-plugin with its `plot` extra."
    return None


def plot_profile(profile: Profile, path: Path) -> None:
    if reason := why_no_plot():
        raise InputError(reason)
    kind = path.suffix.lower()[1:]
    if kind not in ("png", "svg"):
        raise InputError(f"a plot cannot be saved as {path}. End its name in .png or .svg.")
    image = io.BytesIO()
    draw(profile).savefig(image, format=kind, dpi=125, metadata={"Date": None})
    write_atomically(path, _with_palette(image) if kind == "png" else image.getvalue())


def draw(profile: Profile) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.lines import Line2D

    dots = _split_by_capacity(list(_dots(profile)))
    if not dots:
        raise InputError(
            f"profile {profile.name} has no range with measured_tokens, reference_us and "
            "candidate_us, so there is nothing to plot. `ep-plugin tune` writes them."
        )
    panels = sorted(dict.fromkeys(dot.panel for dot in dots), key=lambda panel: panel[0])
    lines = sorted({dot.line for dot in dots})
    if len(panels) > MAX_PANELS or len(lines) > MAX_LINES or len(dots) > MAX_DOTS:
        raise InputError(
            f"profile {profile.name} is too large to plot, with {len(panels)} panels, {len(lines)} "
            f"lines and {len(dots)} points. The limits are {MAX_PANELS}, {MAX_LINES} and "
            f"{MAX_DOTS}. Plot a copy with fewer entries."
        )
    looks = zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES))
    styles: dict[str, dict[str, Any]] = {
        line: {"color": colour, "marker": marker, "linestyle": dashes, "linewidth": 1.3}
        for line, (colour, marker, dashes) in zip(lines, looks, strict=False)
    }
    columns = min(len(panels), 2 if len(panels) == 4 else _COLUMNS)
    rows, width = -(-len(panels) // columns), max(8, 4.5 * columns)
    layout = ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1)
    figure = Figure((width, 2 + 3.7 * rows), layout=layout)
    body = figure.add_subfigure(figure.add_gridspec()[0])
    for n, panel in enumerate(panels):
        axes = body.add_subplot(rows, columns, n + 1, sharey=body.axes[0] if n else None)
        _draw_panel(axes, [dot for dot in dots if dot.panel == panel], styles)
        if n % columns == 0:
            axes.set_ylabel("time saved against the reference (%)")

    handles = [Line2D([], [], label=line, **style) for line, style in styles.items()]
    handles += [
        Line2D([], [], label=label, color="grey", marker="o", linestyle="", markerfacecolor=face)
        for label, face in (("filled: accepted", "grey"), ("hollow: rejected", "white"))
    ]
    across = min(len(handles), int(width / (0.9 + 0.075 * max(16, *map(len, lines)))))
    body.legend(
        handles=handles, loc="outside upper center", ncols=across, frameon=False, handlelength=3.5
    )
    setups = dict.fromkeys(dot.setup for dot in dots)
    title = "\n".join(textwrap.fill(setup, int(9 * width)) for setup in setups)
    figure.suptitle(title, fontweight="bold", parse_math=False)
    if caption := textwrap.fill(_caption(profile), int(15 * width), max_lines=6):
        figure.supxlabel(caption, x=0.01, ha="left", size=8.5, color="0.25", parse_math=False)
    return figure


def _draw_panel(axes: "Axes", dots: list[_Dot], styles: dict[str, dict[str, Any]]) -> None:
    from matplotlib.ticker import NullLocator

    axes.axhline(0, color="0.4", linewidth=0.8)
    for line, style in styles.items():
        own = sorted((dot for dot in dots if dot.line == line), key=lambda dot: dot.tokens)
        if not own:
            continue
        tokens, gains = [dot.tokens for dot in own], [dot.gain for dot in own]
        axes.plot(tokens, gains, label=line, markersize=0, **style)
        colour, marker = style["color"], style["marker"]
        faces = [colour if dot.accepted else "white" for dot in own]
        axes.scatter(tokens, gains, s=38, c=faces, marker=marker, edgecolors=colour, zorder=3)
    counts = sorted({dot.tokens for dot in dots})
    ticks = counts[:1]
    for count in counts:  # as many as have room
        if count > ticks[-1] * (counts[-1] / counts[0]) ** (1 / 13):
            ticks.append(count)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(n) if n % 1024 else f"{n // 1024}K" for n in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("tokens per rank")
    kind, model = dots[0].panel
    accepted = sum(dot.accepted for dot in dots)
    title = f"{model}\n{kind}: {accepted} of {len(dots)} accepted"
    axes.set_title(title, size=10.5, parse_math=False)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _dots(profile: Profile) -> Iterator[_Dot]:
    mixed = len({_setup(entry.key) for entry in profile.entries}) > 1
    for entry in profile.entries:
        key, model = entry.key, _label(Path(entry.model).name or entry.model)
        setup = _setup(key)
        model += "\n" + textwrap.fill(setup, 45) if mixed else ""
        spans: list[tuple[str, Range]] = [("dispatch + combine", span) for span in entry.launches]
        for experts in entry.experts:
            spans += [(_label(f"expert tiles, {experts.format}"), span) for span in experts.ranges]
        for kind, span in spans:
            if span.measured_tokens and span.reference_us and span.candidate_us:
                gain = 100 * (1 - span.candidate_us / span.reference_us)
                line, tokens = f"{key.wire}, {key.family}", span.measured_tokens
                yield _Dot((kind, model), setup, line, key.capacity, tokens, gain, span.accepted)


def _split_by_capacity(dots: list[_Dot]) -> list[_Dot]:
    """Only where one line would otherwise pass a token count twice."""
    if len({(dot.panel, dot.line, dot.tokens) for dot in dots}) == len(dots):
        return dots
    return [dot._replace(line=f"{dot.line}, capacity {dot.capacity}") for dot in dots]


def _setup(key: Key) -> str:
    text = f"{_label(key.gpu)}, {key.transport} transport, {key.ranks} rank{'s' * (key.ranks > 1)}"
    return text + (f" ({key.ranks_per_gpu} sharing one GPU)" if key.ranks_per_gpu > 1 else "")


def _caption(profile: Profile) -> str:
    who = profile.provenance.measured_by
    return _label((f"Measured by {who}. " if who else "") + profile.description, 1500)


def _label(text: str, most: int = 60) -> str:
    """A control character would spoil an SVG, and reach the terminal in matplotlib's warning."""
    text = printable(" ".join(text[: most + 1].split()))
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _with_palette(png: io.BytesIO) -> bytes:
    """Much smaller, and looks the same. Pillow comes with matplotlib."""
    from PIL import Image

    smaller = io.BytesIO()
    image = Image.open(png).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(smaller, "png", optimize=True)
    return smaller.getvalue()
