"""Opens the selected profile on all ranks together."""

import logging

from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.profiles.files import digest, load_profile
from ep_plugin.tuning import Profile, environment

logger = logging.getLogger(__name__)


def select_profile(options: Options, ranks: Ranks | None) -> Profile | None:
    """All ranks call this, also those without a profile. Their paths may differ, but not what
    they find there."""

    def load() -> Profile | None:
        return None if options.profile is None else load_profile(options.profile)

    if ranks is None:
        return load()
    profile = ranks.together(load, "Check the profile on that host.")
    content = "none" if profile is None else f"{profile.name} (digest {digest(profile)})"
    ranks.agree({"the profile's content": content})
    return profile


def warn_of_other_environment(profile: Profile | None, ranks: Ranks | None) -> None:
    """Rank 0 speaks for all hosts."""
    if profile is None:
        return
    mine = ", ".join(environment.differences(profile.provenance))
    found = [mine] if ranks is None else ranks.share(mine)
    if ranks is not None and ranks.rank != 0:
        return
    for differences in filter(None, dict.fromkeys(found)):
        logger.warning(
            "ep-plugin: on rank %d, profile %s was measured with another %s. Its gains may not "
            "hold: `ep-plugin tune` measures them here.",
            found.index(differences),
            profile.name,
            differences,
        )
