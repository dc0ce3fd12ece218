"""One layer of the trained model, with the activations and the routing that real text gives it.

For a host that cannot download the model, `python -m support.trained_layer FILE` extracts the layer
elsewhere (with tests/ on PYTHONPATH), and EP_PLUGIN_TRAINED_LAYER=FILE names it to the tests.
"""

import sys

import gguf
import torch

from ep_plugin import ExpertMatrix
from support import blocks, granite

VARIABLE = "EP_PLUGIN_TRAINED_LAYER"
# This layer turns the first token into one of the model's massive activations, of over 10,000.
LAYER, TOKENS, HELD = 5, 400, 12


def extract(path):
    """Keeps all of the first token's experts, and then those with the lowest ids."""
    model = granite.load(layers=LAYER + 1)
    x, ids, weights = granite.experts_inputs(model, granite.sample_tokens()[:TOKENS])[LAYER]
    held = sorted([*dict.fromkeys([*ids[0].tolist(), *range(HELD)])][:HELD])
    expert_map = torch.full((granite.EXPERTS,), -1)
    expert_map[held] = torch.arange(HELD)
    experts = model.model.layers[LAYER].block_sparse_moe.experts
    matrices = [*experts.gate_up_proj[held].chunk(2, dim=1), experts.down_proj[held]]
    matrices = [matrix.bfloat16().contiguous() for matrix in matrices]  # as the checkpoint has them
    layer = dict(x=x.bfloat16(), ids=ids, weights=weights, expert_map=expert_map, matrices=matrices)
    torch.save(layer, path)


def quantized(data, kind, device):
    """Real weights [experts, rows, cols] in one of the oracle's kinds, rounded to the nearest."""
    if kind == "fp8":
        tiles = data.float().unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
        scales = tiles.abs().amax((2, 4), keepdim=True) / 448
        codes = (tiles / scales).to(torch.float8_e4m3fn).view(data.shape)
        return ExpertMatrix(codes.to(device), "fp8_block", scales[:, :, 0, :, 0].to(device))
    if kind == "mxfp4":
        groups = data.float().unflatten(2, (-1, 32))
        powers = (groups.abs().amax(-1, keepdim=True).log2().floor() - 2).clamp(min=-127)
        between_codes = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
        codes = torch.bucketize(groups.abs() / 2**powers, between_codes) + 8 * (groups < 0)
        codes = codes.flatten(2).to(torch.uint8)
        packed, scales = codes[..., ::2] | codes[..., 1::2] << 4, (powers[..., 0] + 127).byte()
        return ExpertMatrix(packed.to(device), "mxfp4", scales.to(device))
    if kind in blocks.NAMES:
        file_bytes = torch.from_numpy(gguf.quantize(data.float().numpy(), blocks.type_of(kind)))
        matrix = ExpertMatrix(file_bytes.to(device), kind)
        matrix.file_bytes = file_bytes
        return matrix
    return ExpertMatrix(data.to(device, kind))


if __name__ == "__main__":
    extract(sys.argv[1])
