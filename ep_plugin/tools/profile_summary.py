"""What a profile holds, in a few lines."""

import msgspec

from ep_plugin.runtime.profiles.files import profile_path
from ep_plugin.text import printable
from ep_plugin.tuning import Key, Profile
from ep_plugin.tuning.profile import Range


class ProfileSummary(msgspec.Struct):
    name: str
    path: str
    measured_by: str | None
    hardware: list[str]
    shared_gpu: bool
    models: list[str]
    entries: int
    accepted: int  # ranges
    rejected: int

    def __str__(self) -> str:
        credit = f"; measured by {self.measured_by}" if self.measured_by else ""
        ranges = f"{self.accepted} accepted, {self.rejected} rejected"
        lines = (
            f"{self.name}: {', '.join(self.models)} on {'; '.join(self.hardware)}",
            f"  entries: {self.entries}; ranges: {ranges}{credit}",
            f"  {self.path}",
        )
        return "\n".join(map(printable, lines))


def summarize(profile: Profile, name: str) -> ProfileSummary:
    entries = profile.entries
    ranges: list[Range] = [r for entry in entries for r in entry.launches]
    ranges += [r for entry in entries for experts in entry.experts for r in experts.ranges]
    accepted = sum(r.accepted for r in ranges)
    return ProfileSummary(
        profile.name,
        str(profile_path(name)),
        profile.provenance.measured_by,
        list(dict.fromkeys(show_hardware(entry.key) for entry in entries)),
        any(entry.key.ranks_per_gpu > 1 for entry in entries),
        list(dict.fromkeys(entry.model for entry in entries)),
        len(entries),
        accepted,
        len(ranges) - accepted,
    )


def show_hardware(key: Key) -> str:
    if key.ranks_per_gpu > 1:
        place = f"{key.ranks_per_gpu} sharing one GPU, so never for a GPU to each rank"
    else:
        place = f"{key.gpus_per_node} on each node"
    return f"{key.gpu}, {key.transport}, {key.ranks} rank(s), {place}"
