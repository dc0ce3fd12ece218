"""A pipeline is refused exactly where vLLM's own core and scheduler take a step too early."""

from collections import deque
from concurrent.futures import Future
from itertools import pairwise
from unittest import mock

import pytest

from ep_plugin.errors import LoadError

pytestmark = pytest.mark.vllm
ANSWER = 6


class Workers:
    """An executor that samples token 1 at once, and notes the steps that compute anything."""

    def __init__(self):
        self.steps, self.busy = 0, []

    def execute_model(self, step, non_block):
        self.steps += 1
        self.requests = list(step.num_scheduled_tokens)
        self.busy += [self.steps] * bool(self.requests)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar, non_block):
        from vllm.v1.outputs import ModelRunnerOutput

        done = Future()
        done.set_result(
            ModelRunnerOutput(self.requests, sampled_token_ids=[[1] for _ in self.requests])
        )
        return done


def scheduler_with_a_request(config):
    from vllm import SamplingParams
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    config.cache_config.num_gpu_blocks = 8
    scheduler = config.scheduler_config.get_scheduler_cls()(
        config, KVCacheConfig(8, [], []), StructuredOutputManager(config), block_size=16
    )
    sampling = SamplingParams(max_tokens=ANSWER, ignore_eos=True)
    scheduler.add_request(Request("a", [5, 6, 7], sampling, None))
    return scheduler


def fewest_steps_between_two_of_a_request(config):
    from vllm.v1.engine.core import EngineCore

    core = mock.MagicMock(is_pooling_model=False, is_mm_encoder_only=False, deferred_step=None)
    core.scheduler, core.model_executor = scheduler_with_a_request(config), Workers()
    core.batch_queue, core.batch_queue_size = deque(), config.max_concurrent_batches
    core._should_throttle_prefills = core._wait_for_new_request = lambda *_: False
    core._wait_for_output = Future.result
    while core.scheduler.has_unfinished_requests():
        EngineCore.step_with_batch_queue(core)
    assert len(core.model_executor.busy) == ANSWER
    return min(later - earlier for earlier, later in pairwise(core.model_executor.busy))


def check(worker, stages, dp, is_async):
    from ep_plugin.engines.vllm.support import check_pipeline

    config = worker.config(None, enable_prefix_caching=False)
    config.parallel_config.pipeline_parallel_size = stages
    config.parallel_config.data_parallel_size = dp
    config.scheduler_config.async_scheduling = is_async
    if fewest_steps_between_two_of_a_request(config) >= stages:
        check_pipeline(config)
        return
    with pytest.raises(LoadError, match=f"with {stages} pipeline stages and no async scheduling"):
        check_pipeline(config)
    config.model_config.runner_type = "pooling"  # which samples nothing
    check_pipeline(config)


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("is_async", [False, True])
def test_it_is_refused_if_a_step_can_come_before_its_token(vllm_ranks, stages, dp, is_async):
    vllm_ranks(1, 1).run(check, stages, dp, is_async)
