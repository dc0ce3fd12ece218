"""What a load gets, and why. The load and the tools decide here, with no torch and no device."""

from ep_plugin.runtime.planning.load import LoadPlan, plan
from ep_plugin.transports.facts import Layer, Site, Topology

__all__ = ["Layer", "LoadPlan", "Site", "Topology", "plan"]
