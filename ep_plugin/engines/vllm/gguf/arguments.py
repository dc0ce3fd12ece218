"""Turns the arguments of `vllm serve model.gguf` into a configuration that loads it."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from vllm import envs

from ep_plugin.checkpoints.gguf.architectures import architecture_of
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.config import model_config
from ep_plugin.checkpoints.gguf.errors import FileError, naming_settings
from ep_plugin.checkpoints.gguf.folder import write_model_folder
from ep_plugin.checkpoints.gguf.generation import generation_config
from ep_plugin.checkpoints.gguf.hub import HubModel
from ep_plugin.checkpoints.gguf.original import original_config, original_generation_config
from ep_plugin.checkpoints.gguf.paths import on_hub
from ep_plugin.checkpoints.gguf.weights import GgufWeights, find_weights
from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.support import unsupported

_SPECULATION_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")

logger = logging.getLogger(__name__)


@naming_settings("--tokenizer", "--hf-config-path", "--hf-overrides")
def configure(given: Any, create_engine_config: Callable[[Any], Any], download: bool = True) -> Any:
    """Whatever is wrong with the file is found here, before any worker starts and before any weight
    is downloaded."""
    _check(given)
    log_as_vllm_does()
    logger.info("ep-plugin: reading the header of %s", given.model)
    named = on_hub(Path(given.model))
    hub = HubModel(*named, given.revision, given.download_dir, given.hf_token) if named else None
    checkpoint = hub.headers() if hub else Checkpoint.open(Path(given.model))

    args = copy.copy(given)
    if hub:  # vLLM would also ask for this revision of a tokenizer or a configuration
        args.revision = None
    if args.tokenizer == args.model:
        args.tokenizer = None
    args.hf_overrides = _with_float_scale(args.hf_overrides)
    model, generation = _configs(args, checkpoint)
    tokenizer = args.tokenizer is None and not args.skip_tokenizer_init
    cache = Path(envs.VLLM_CACHE_ROOT, "ep_plugin", "gguf")
    folder = write_model_folder(checkpoint, cache, model, generation, tokenizer, "VLLM_CACHE_ROOT")
    args.served_model_name = args.served_model_name or given.model
    args.model, args.hf_config_path = str(folder.path), None
    args.quantization = args.load_format = GGUF_FORMAT
    args.config_format = "hf"

    try:
        config = create_engine_config(args)
    except StrictDataclassError as error:
        raise FileError(
            f"transformers refuses the model's configuration ({error.__cause__ or error}). Correct "
            "that in --hf-overrides or --hf-config-path."
        ) from None
    hf_config = config.model_config.hf_config
    if getattr(hf_config, "n_shared_experts", None) == 0:
        # vLLM builds shared experts unless this is None, which transformers refuses to set.
        vars(hf_config)["n_shared_experts"] = None
    config.quant_config.weights = find_weights(checkpoint, hf_config)
    _check_tp(config.parallel_config, config.quant_config.weights)
    config.quant_config.folder = folder
    if hub and download:
        config.quant_config.weights = find_weights(hub.download(), hf_config)
    return config


def _configs(args: Any, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contents of config.json and generation_config.json."""
    if args.hf_config_path is None:
        overrides = None if callable(args.hf_overrides) else args.hf_overrides
        return model_config(checkpoint, overrides), generation_config(checkpoint.metadata)
    source, hub = str(args.hf_config_path), {"revision": args.revision, "token": args.hf_token}
    model = original_config(source, architecture_of(checkpoint), **hub)
    generation = original_generation_config(source, **hub)
    if "eos_token_id" not in generation:
        generation = generation_config(checkpoint.metadata, model.get("eos_token_id")) | generation
    return _with_float_scale(model), generation


def _with_float_scale(values: Any) -> Any:
    """transformers takes 16.0, and refuses 16."""
    if isinstance(values, dict) and type(scale := values.get("routed_scaling_factor")) is int:
        return values | {"routed_scaling_factor": float(scale)}
    return values


def _check_tp(parallel: Any, weights: GgufWeights) -> None:
    """Without EP, each rank of TP, DP and PCP holds some columns of every down matrix."""
    if parallel.enable_expert_parallel:
        return
    tp = parallel.tensor_parallel_size
    ranks = tp * parallel.data_parallel_size * parallel.prefill_context_parallel_size
    downs = (layer["down"] for layer in weights.experts.values())
    widest = max(downs, key=lambda weight: weight.tensor.block)
    down = widest.tensor
    sizes = widest.format.tp_sizes(down.shape[-1])
    if ranks not in sizes:
        flags = "-tp" if ranks == tp else "-tp x -dp x -pcp"
        raise unsupported(
            f"cutting the {down.type.name} blocks of tensor {down.name} with {flags} {ranks}",
            f"Add --enable-expert-parallel, or choose {flags} from {sizes}",
        )


def _check(args: Any) -> None:
    speculation = args.speculative_config or {}
    method = args.spec_method or speculation.get("method")
    if (speculation or method or args.spec_model) and method not in _SPECULATION_WITHOUT_WEIGHTS:
        raise unsupported(
            f"speculative decoding with {method or 'a draft model'} beside a GGUF",
            'Use "method": "ngram" or no speculation',
        )
    if args.quantization not in (None, "gguf"):
        raise unsupported(f"--quantization {args.quantization} for a GGUF", "Remove it")
    if args.load_format not in ("auto", "gguf"):
        raise unsupported(f"--load-format {args.load_format} for a GGUF", "Remove it")
