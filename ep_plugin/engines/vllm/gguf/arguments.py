"""Turns the arguments of `vllm serve model.gguf` into a configuration that loads it."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import envs

from ep_plugin.engines.gguf.checkpoint import Checkpoint
from ep_plugin.engines.gguf.config import check_architecture, check_groups
from ep_plugin.engines.gguf.folder import write_model_folder
from ep_plugin.engines.gguf.weights import find_weights
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.seam import GGUF_FORMAT
from ep_plugin.engines.vllm.support import refuse_any
from ep_plugin.errors import LoadError

_SPECULATION_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")

logger = logging.getLogger(__name__)


def configure(given: Any, create_engine_config: Callable[[Any], Any]) -> Any:
    """Whatever is wrong with the file is found here, before any worker starts."""
    _check(given)
    log_as_vllm_does()
    logger.info("ep-plugin: reading the header of %s", given.model)
    checkpoint = Checkpoint.open(Path(given.model))
    check_architecture(checkpoint)

    args = copy.copy(given)
    if args.tokenizer == args.model:
        args.tokenizer = None
    cache = Path(envs.VLLM_CACHE_ROOT, "ep_plugin", "gguf")
    try:
        folder = write_model_folder(
            checkpoint,
            cache,
            config=args.hf_config_path is None,
            tokenizer=args.tokenizer is None and not args.skip_tokenizer_init,
        )
    except OSError as error:
        raise LoadError(
            f"{cache} cannot be written: {error.strerror}. Set VLLM_CACHE_ROOT to another folder."
        ) from None
    args.served_model_name = args.served_model_name or given.model
    args.model = str(folder)
    args.quantization = args.load_format = GGUF_FORMAT
    args.config_format = "hf"

    config = create_engine_config(args)
    hf_config = config.model_config.hf_config
    refuse_any(
        (
            hf_config.model_type not in ("deepseek_v2", "deepseek_v3"),
            f"a GGUF with the configuration of a {hf_config.model_type} model",
            "Give --hf-config-path that of DeepSeek V2, V3 or R1",
        )
    )
    check_groups(hf_config)
    config.quant_config.weights = find_weights(checkpoint.tensors, hf_config)
    return config


def _check(args: Any) -> None:
    speculation = args.speculative_config or {}
    method = args.spec_method or speculation.get("method")
    refuse_any(
        (
            (speculation or method or args.spec_model)
            and method not in _SPECULATION_WITHOUT_WEIGHTS,
            f"speculative decoding with {method or 'a draft model'} beside a GGUF",
            'Use "method": "ngram" or no speculation',
        ),
        (
            args.quantization not in (None, "gguf"),
            f"--quantization {args.quantization} for a GGUF",
            "Remove it",
        ),
        (
            args.load_format not in ("auto", "gguf"),
            f"--load-format {args.load_format} for a GGUF",
            "Remove it",
        ),
    )
