"""Expert weights, and the kernels that run on them."""

from ep_plugin.experts.functions import fused_moe, mul_mat_id
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import last_route
from ep_plugin.experts.swiglu import Experts

__all__ = ["ExpertMatrix", "Experts", "fused_moe", "last_route", "mul_mat_id"]
