"""Launch settings of the transports, and where they come from."""

from ep_plugin.tuning.resolver import Resolved, resolve
from ep_plugin.tuning.settings import Bucket, Key, Launch, Profile, Settings
from ep_plugin.tuning.table import global_table

__all__ = ["Bucket", "Key", "Launch", "Profile", "Resolved", "Settings", "global_table", "resolve"]
