"""A fault that a running server can be given: --worker-extension-cls support.swapped_experts.Swap,
and then /collective_rpc with VLLM_SERVER_DEV_MODE=1."""


class Swap:
    def swap_two_experts(self):
        """In every layer, as a wrong placement would."""
        for name, weight in self.model_runner.model.named_parameters():
            if name.endswith(("w13_weight", "w2_weight")):
                weight.data[[3, 4]] = weight.data[[4, 3]]
