"""What a load gets, and why. The load and the tools decide here, with no torch and no device."""

from ep_plugin.runtime.planning.facts import Layer, Site, Topology
from ep_plugin.runtime.planning.load import LoadPlan, plan

__all__ = ["Layer", "LoadPlan", "Site", "Topology", "plan"]
