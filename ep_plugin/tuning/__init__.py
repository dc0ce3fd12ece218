"""Launch settings of the transports and tiles of the experts, and where they come from."""

from ep_plugin.options import Launch
from ep_plugin.tuning.plans import LaunchPlan, plan_for, resolve_plans
from ep_plugin.tuning.profile import Profile
from ep_plugin.tuning.resolver import Resolved, resolve
from ep_plugin.tuning.settings import Bucket, Key, Settings
from ep_plugin.tuning.tiers import Tier, make_tiers

__all__ = [
    "Bucket", "Key", "Launch", "LaunchPlan", "Profile", "Resolved",
    "Settings", "Tier", "make_tiers", "plan_for", "resolve", "resolve_plans",
]  # fmt: skip
