"""The gauge that says what became of the selected profile."""

from ep_plugin.tuning.choice import Choice

NAME = "ep_plugin_profile_status"
HELP = "Always 1. Its labels say what one rank made of the selected profile for one family."


def status_labels(profile: str, choice: Choice) -> dict[str, str]:
    return {
        "family": choice.key.family,
        "capacity": str(choice.key.capacity),
        "profile": profile,
        "outcome": choice.outcome,
        "source": choice.source,
        "differing": ",".join(choice.differing),
        "capacities": ",".join(map(str, choice.capacities)),
    }
