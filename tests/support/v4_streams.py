"""V4's mixing of its residual streams in plain torch, for hosts without TileLang, in which vLLM has
it on CUDA. Attention and the MoE stay vLLM's. For a server: --worker-cls support.v4_streams.Worker
"""

import torch
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch
from vllm.models.deepseek_v4.nvidia import model
from vllm.v1.worker import gpu_worker


def _normalized(x, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def _enter(streams, *mixer, norm_weight, norm_eps):
    post_mix, stream_mix, x = mhc_pre_torch(streams, *mixer)
    return streams, post_mix, stream_mix, (_normalized(x, norm_eps) * norm_weight).to(x.dtype)


def _first(x, fn, *mixer, fn_broadcast, **norm):
    return _enter(x[:, None].repeat(1, fn.shape[1] // x.shape[1], 1), fn, *mixer, **norm)


def _next(x, streams, post_mix, stream_mix, *mixer, n_splits, tile_n, **norm):
    return _enter(mhc_post_torch(x, streams, post_mix, stream_mix), *mixer, **norm)


def _last(streams, fn, scale, base, norm_eps, eps):
    shares = torch.sigmoid(_normalized(streams.flatten(1), norm_eps) @ fn.T * scale + base) + eps
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def by_hash(logits, ids, *rest):
    """This and the next stand for the CPU's routers, which need AVX-512."""
    weights = torch.nn.functional.softplus(logits).sqrt().gather(1, ids.long())
    return rest[-1] * weights / weights.sum(1, keepdim=True), ids


def by_score(_, logits, bias, topk, *rest):
    ids = (torch.nn.functional.softplus(logits).sqrt() + bias).topk(topk).indices
    return by_hash(logits, ids.int(), rest[-2])


def install():
    model.mhc_pre_broadcast_tilelang = _first
    model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = _next
    model.mhc_post_tilelang = mhc_post_torch
    model.hc_head_fused_kernel_tilelang = _last


class Worker(gpu_worker.Worker):
    def init_device(self):
        install()
        super().init_device()
