"""What each quantized wire costs the trained model, which is otherwise in FP32.

With tests/ on PYTHONPATH, `python -m support.wire_error` prints docs/data/wire-error.csv.
"""

from contextlib import ExitStack, contextmanager

import torch

from ep_plugin.ops.wire import encoding_of
from ep_plugin.reference import round_to
from support import granite

COLUMNS = (
    "wire,tokens,least_layer_error,median_layer_error,largest_layer_error,perplexity,"
    "standard_error_of_change,kl_divergence,same_top_token"
)


def row_errors(got, wanted):
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1)


@contextmanager
def behind(wire, model):
    """Only the experts get rounded tokens, as the router runs before dispatch. Gives a list that
    gets each layer's median error, against the same experts on tokens that are not rounded."""
    errors = []

    def rounded(experts, arguments, exact):
        x, *routing = arguments
        got = experts.forward(round_to(x, encoding_of(wire)), *routing)
        errors.append(row_errors(got, exact).median())
        return got

    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.block_sparse_moe.experts.register_forward_hook(rounded))
        yield errors


def main():
    model, tokens = granite.load(), torch.tensor(granite.sample_tokens())

    def predict():
        every = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        return every, -every.gather(1, tokens[1:, None])

    exact, exact_losses = predict()
    print(COLUMNS)
    print(f"none,{len(tokens)},,,,{exact_losses.mean().exp():.4f},,,")
    for wire in ("fp8", "fp4"):
        with behind(wire, model) as errors:
            got, losses = predict()
        figures = (
            *torch.stack(errors).quantile(torch.tensor([0, 0.5, 1])),
            losses.mean().exp(),
            (losses - exact_losses).std() / len(losses) ** 0.5,
            (exact - got).mul_(exact.exp()).sum(1).mean(),
            (exact.argmax(1) == got.argmax(1)).float().mean(),
        )
        print(wire, len(tokens), *(f"{figure:.4f}" for figure in figures), sep=",", flush=True)


if __name__ == "__main__":
    main()
