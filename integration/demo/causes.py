"""Finds why a server failed, in a log where that is followed by pages of its consequences."""

import re
import signal

# In order of trust. Within a kind, the earliest line is the cause of the later ones.
_CAUSES = (
    r"\bLoadError: (ep-plugin: .*)",
    r"\bCRITICAL .*?(ep-plugin: .*) Rank \d+ (?:exits|is killed)\.$",
    r"\bERROR .*?\] (Worker proc \S+ died unexpectedly \(exit code: \S+\))",
    r"\bWARNING .*?(ep-plugin: rank \d+ saw rank \d+ disappear.*)$",
    r"\bERROR .*?\] ((?:\w+\.)*\w*(?:Error|Exception)(?:: .*)?)$",
)
# Tracebacks without a level include harmless ones, so only the last counts.
_LAST_ERROR = r"(?:\w+\.)*\w*(?:Error|Exception): .*|\berror: .*"


def find_cause(log: str, status: int | None) -> str | None:
    """`status` is None while the server runs."""
    for pattern in _CAUSES:
        if found := re.search(pattern, log, re.MULTILINE):
            return found[1]
    if status is None:
        return None
    if status < 0:
        hint = ", as when memory runs out" * (status == -signal.SIGKILL)
        return f"vLLM was ended by {signal.Signals(-status).name}{hint}."
    last = [*re.finditer(_LAST_ERROR, log)][-1:]
    # A message of several lines, as pydantic's are, ends the log.
    return " ".join(log[last[0].start() :].split())[:1000] if last else log.strip()[-1000:]
