"""The options that several commands share."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ep_plugin.health.timeouts import COMMAND_STARTUP_S
from ep_plugin.options import LL_MAX_TOKENS, ExpertsOption, FamilyOption, Options, WireOption
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.registry import option_values

if TYPE_CHECKING:
    TransportOption = str
else:
    TransportOption = Literal[option_values()]

DEFAULTS = Options()
STARTUP_TIMEOUT_S = COMMAND_STARTUP_S

Model = Annotated[
    str, Option(help=f"A preset ({', '.join(PRESETS)}), a model's folder, or its hub name.")
]
Ranks = Annotated[
    int | None,
    Option(help="Ranks to start here.", show_default="torchrun's, or one per GPU and 2 at least"),
]
Tp = Annotated[
    int | None, Option(min=1, max=1024, help="The -tp of a server without DP, in place of --ranks.")
]
Ep = Annotated[bool, Option("--ep", help="With --tp: that server has --enable-expert-parallel.")]
Transport = Annotated[TransportOption, Option(help="As when serving.")]
Wire = Annotated[WireOption, Option(help="Dispatch payload.")]
Family = Annotated[FamilyOption, Option(help="Kernel family.")]
Device = Annotated[
    Literal["auto", "cuda", "cpu"], Option(help="cuda is also ROCm. auto takes GPUs if it can.")
]
Capacity = Annotated[
    int | None,
    Option(min=1, help="Tokens per rank that the buffers hold.", show_default="the most tokens"),
]
Seed = Annotated[int, Option(help="Of all data and routes.")]
Routing = Annotated[
    str, Option(help="uniform, group-limited, correlated, skewed, granite, or a trace's path.")
]
Mode = Annotated[
    Literal["auto", "eager", "graph"], Option(help="auto replays a graph on GPUs, as serving does.")
]
Warmup = Annotated[int, Option(min=1, max=200, help="Untimed rounds before each run.")]
Rounds = Annotated[int, Option(min=1, max=10_000, help="Timed rounds of each run.")]
LlMaxTokens = Annotated[
    int | None,
    Option(
        min=1, help="Where --family auto switches.", show_default=f"{LL_MAX_TOKENS}, or a profile's"
    ),
]
Experts = Annotated[ExpertsOption, Option(help="As when serving.")]
_DTYPE = "Of the activations, as vLLM's --dtype."
Dtype = Annotated[Literal["auto", "bfloat16", "float16"], Option(help=_DTYPE)]
AnyDtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], Option(help=_DTYPE)]
Geometry = Annotated[str | None, Option(help='As when serving: {"dispatch": {"blocks": 32}}.')]
ReferenceGeometry = Annotated[str | None, Option(help="What you serve with, as the reference.")]
Profile = Annotated[str | None, Option(help="The name of a shipped profile, or a path.")]
ProfileName = Annotated[
    str | None, Argument(metavar="PROFILE", help="The name of a shipped profile, or a path.")
]
RequireProfile = Annotated[bool, Option("--require-profile", help="A miss is an error.")]
Timeout = Annotated[float, Option(help="Longest wait for a rank, in seconds.")]
StartupTimeout = Annotated[float, Option(help="The same while the ranks connect.")]
AllowUntested = Annotated[bool, Option("--allow-untested", help="As when serving.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
