"""Puts a vLLM worker under the heartbeat, with timeouts that follow vLLM's own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.distributed import get_ep_group

from ep_plugin.engines.vllm.activity import Activity
from ep_plugin.engines.vllm.lifecycle import Lifecycle
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.transports import Deadline, Transport
from ep_plugin.transports.heartbeat import Heartbeat
from ep_plugin.transports.ranks import Ranks


class WorkerHealth:
    def __init__(self, config: Any, options: Options, on_shutdown: Callable[[], None]) -> None:
        self._timeouts = timeouts = Timeouts.for_engine(options)
        self.lifecycle = Lifecycle(config)
        self.activity = Activity(config, on_shutdown)
        self.deadline = Deadline(timeouts.silence_s, timeouts.startup_s, self.lifecycle.is_serving)
        self._heartbeat: Heartbeat | None = None

    def ranks(self) -> Ranks:
        group = get_ep_group()
        return Ranks(group.cpu_group, group.device_group, self._timeouts.startup_s)

    def watch(self, transport: Transport) -> None:
        if transport.name == "local":
            return
        if self._heartbeat is None:
            deadline = replace(self.deadline, is_serving=self.activity.is_serving)
            self._heartbeat = Heartbeat(self.ranks(), deadline, self.activity.sample)
        self._heartbeat.watch(transport.progress, transport.long_wait)

    def note_layer(self) -> None:
        self.lifecycle.note_step()

    def close(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.close()
