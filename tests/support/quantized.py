"""Experts as quantizers write them, and their values, with no code of the plugin's.

compressed-tensors chooses every scale, and packs and unpacks its own files. AWQ's and GPTQ's words
come from vLLM's packers. ModelOpt's and Quark's files have compressed-tensors' bytes under their
own names.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from ep_plugin import ExpertMatrix
from integration.demo.tiny_model import WEIGHTS

ROLES = ("gate", "up", "down")
PACKED, NVFP4, FLOAT = "pack-quantized", "nvfp4-pack-quantized", "float-quantized"
_OTHERS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*\.0\.mlp\..*"]
_OTHERS_BY_WILDCARD = ["lm_head", "*self_attn*", "*shared_experts*", "*.0.mlp.*"]


class Kind(NamedTuple):
    method: str  # as vLLM's registry names it
    config: dict
    write: Callable  # of a weight: its tensors by their suffixes, and their values
    format: str  # of the plugin's that must serve it

    def quant_config(self):
        from vllm.model_executor.layers.quantization import get_quantization_config

        return get_quantization_config(self.method).from_config(json.loads(json.dumps(self.config)))


def scheme_of(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def parameters(args, weight):
    found, groups = {}, weight.float().flatten()
    if args.strategy == "block":
        groups = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        groups = groups.transpose(1, 2).flatten(2)
    elif args.strategy != "tensor":
        groups = weight.float().unflatten(1, (-1, args.group_size or weight.shape[1]))
    least, most = groups.amin(-1), groups.amax(-1)
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(least.min(), most.max())
    scale, zero = calculate_qparams(least, most, args, found.get("weight_global_scale"))
    scale = scale.to(weight.dtype) if args.type == "int" else scale
    return found | {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}


def compress(format, scheme, weight):
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(parameters(scheme.weights, weight), scheme)
    wide = (
        tensors | {"weight_scale": tensors["weight_scale"].float()} if format == PACKED else tensors
    )
    values = compressor.decompress(wide, scheme)["weight"].float()
    if (inputs := scheme.input_activations) and inputs.dynamic is not True:
        own = weight.abs().max().item()  # so that it differs among experts and versions
        name, value = ("input_global_scale", 100.0) if format == NVFP4 else ("input_scale", own)
        tensors[name] = torch.tensor([value])
    return tensors, values


def compressed_tensors(format, ours, preset, **changes):
    scheme = scheme_of(preset, **changes)
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = dict(quant_method="compressed-tensors", format=format, config_groups=groups)
    write = partial(compress, format, scheme)
    return Kind("compressed-tensors", config | {"ignore": _OTHERS}, write, ours)


def in_words(method, group, weight):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    args = QuantizationArgs(num_bits=4, group_size=group, symmetric=method == "gptq")
    _, scale, zero = parameters(args, weight).values()
    codes = quantize(weight.float(), scale.float(), zero, args, dtype=torch.int8).int()
    values = (codes.unflatten(1, (-1, group)) - zero[..., None]) * scale.float()[..., None]
    codes, zeros = codes.T.contiguous() + 8, zero.int().T.contiguous() + 8
    tensors = {"scales": scale.T.contiguous()}
    if method == "awq":
        tensors["qweight"] = quant_utils.awq_pack(codes, 4, *codes.shape)
        tensors["qzeros"] = quant_utils.awq_pack(zeros, 4, *zeros.shape)
    else:
        tensors["qweight"] = quant_utils.gptq_pack(codes, 4, *codes.shape)
        tensors["qzeros"] = quant_utils.pack_cols(zeros - 1, 4, *zeros.shape)
        tensors["bias"] = weight.new_zeros(len(weight))  # as AutoGPTQ writes them
    return tensors, values.flatten(1)


def int4_in_words(through, method, group):
    own = {"zero_point": True} if method == "awq" else {"sym": True, "desc_act": False}
    config = dict(quant_method=method, bits=4, group_size=group, **own)
    return Kind(through, config, partial(in_words, method, group), "int4")


def modelopt_nvfp4(weight):
    tensors, values = compress(NVFP4, scheme_of("NVFP4"), weight)
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
        "input_scale": 1 / tensors["input_global_scale"][0],
    }, values


def flat_fp8(preset, weight):
    """The scales have no dimension of size 1."""
    tensors, values = compress(FLOAT, scheme_of(preset), weight)
    return {name: tensor.squeeze() for name, tensor in tensors.items()}, values


def quark_mxfp4(weight):
    tensors, values = compress("mxfp4-pack-quantized", scheme_of("MXFP4A16"), weight)
    return {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}, values


def quark(write, ours, is_dynamic, **tensors):
    own = {"weight": tensors | {"is_dynamic": False}}
    own["input_tensors"] = tensors | {"is_dynamic": is_dynamic}
    config = dict(
        quant_method="quark", global_quant_config=own, layer_quant_config={},
        layer_type_quant_config={}, export={"kv_cache_group": [], "pack_method": "reorder"},
        exclude=_OTHERS,
    )  # fmt: skip
    return Kind("quark", config, write, ours)


def modelopt(method, algorithm, write, ours):
    config = dict(quant_method="modelopt", quant_algo=algorithm, ignore=_OTHERS_BY_WILDCARD)
    return Kind(method, config, write, ours)


_BY_TENSOR, _BY_ROW = partial(flat_fp8, "FP8"), partial(flat_fp8, "FP8_DYNAMIC")
_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
KINDS = {
    "w4a16": compressed_tensors(PACKED, "int4", "W4A16", group_size=32),
    "w4a16-asym": compressed_tensors(PACKED, "int4", "W4A16_ASYM"),
    "awq": int4_in_words("awq_marlin", "awq", 128),
    "gptq": int4_in_words("gptq_marlin", "gptq", 64),
    "gptq-moe-wna16": int4_in_words("moe_wna16", "gptq", 128),
    "nvfp4": compressed_tensors(NVFP4, "nvfp4", "NVFP4"),
    "modelopt-nvfp4": modelopt("modelopt_fp4", "NVFP4", modelopt_nvfp4, "nvfp4"),
    "quark-mxfp4": quark(
        quark_mxfp4, "mxfp4", True, dtype="fp4", qscheme="per_group", group_size=32,
        scale_format="e8m0",
    ),
    "fp8-static": Kind("fp8", _FP8, _BY_TENSOR, "fp8_channel"),
    "fp8-tensor": compressed_tensors(FLOAT, "fp8_channel", "FP8"),
    "fp8-channel": compressed_tensors(FLOAT, "fp8_channel", "FP8_DYNAMIC"),
    "fp8-block": compressed_tensors(FLOAT, "fp8_block", "FP8_BLOCK"),
    "modelopt-fp8": modelopt("modelopt", "FP8", _BY_TENSOR, "fp8_channel"),
    "quark-fp8-tensor": quark(
        _BY_TENSOR, "fp8_channel", False, dtype="fp8_e4m3", qscheme="per_tensor"
    ),
    "quark-fp8-channel": quark(
        _BY_ROW, "fp8_channel", True, dtype="fp8_e4m3", qscheme="per_channel"
    ),
}  # fmt: skip


def random_layer(kind, experts, hidden, inner, seed=0):
    """What a layer's load_weights() takes, and gate, up and down for the oracle. Matrices and
    rows differ in size, and INT4's in their mean, so that a misplaced scale or zero point shows."""
    random, checkpoint, matrices = torch.Generator().manual_seed(seed), [], []
    for role, (rows, cols) in zip(ROLES, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True):
        exact = []
        for expert in range(experts):
            sizes = 2 ** torch.rand(rows + 1, 1, generator=random)
            weight = torch.randn(rows, cols, generator=random)
            if KINDS[kind].format == "int4":
                weight += torch.randn(rows, 1, generator=random) / 2
            weight *= sizes[1:] * sizes[0] ** 2 / 4 / cols**0.5
            tensors, values = KINDS[kind].write(weight.bfloat16())
            checkpoint += [(f"{expert}.{role}_proj.{name}", t) for name, t in tensors.items()]
            exact.append(values)
        matrices.append(ExpertMatrix(torch.stack(exact)))
    return checkpoint, matrices


def write_model(kind, source, folder, dequantized, dtype=torch.bfloat16):
    """`source` with its routed experts quantized, and the same values for transformers."""
    tensors = {name: t.to(dtype) for name, t in load_file(source / WEIGHTS).items()}
    exact = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name in tensors if ".experts." in name]:
        own, exact[name] = KINDS[kind].write(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + end: t.contiguous() for end, t in own.items()}
    fields = json.loads((source / "config.json").read_text())
    own = {"quantization_config": KINDS[kind].config, "dtype": str(dtype).removeprefix("torch.")}
    for path, weights, config in ((folder, tensors, fields | own), (dequantized, exact, fields)):
        shutil.copytree(source, path, ignore=shutil.ignore_patterns(WEIGHTS))
        save_file(weights, path / WEIGHTS, {"format": "pt"})
        (path / "config.json").write_text(json.dumps(config))
