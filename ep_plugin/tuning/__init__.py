"""Launch settings of the transports and tiles of the experts, and where they come from."""

from ep_plugin.tuning.plans import FAMILIES, Plan, family_capacities, plan_for, resolve_plans
from ep_plugin.tuning.profile import Profile
from ep_plugin.tuning.resolver import Resolved, resolve
from ep_plugin.tuning.settings import Bucket, Family, Key, Launch, Settings
from ep_plugin.tuning.table import global_table

__all__ = [
    "FAMILIES", "Bucket", "Family", "Key", "Launch", "Plan", "Profile", "Resolved", "Settings",
    "family_capacities", "global_table", "plan_for", "resolve", "resolve_plans",
]  # fmt: skip
