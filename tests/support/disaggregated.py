"""A prefill server and a decode server that NIXL joins, and the proxy's part between them."""

import json
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from integration.demo.server import LIMIT_S, Server, free_port
from support import serving
from support.replies import post_json

# UCX would listen on every interface, and vLLM on whatever "localhost" is.
LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}


@dataclass(frozen=True)
class Pair:
    prefill: Server
    decode: Server

    def complete(self, prompt, max_tokens, prompt_logprobs=None, **sampling):
        """As one server's. Only the prefill side can score the prompt."""
        first = self.begin(prompt, prompt_logprobs=prompt_logprobs)
        answer = self.finish(first, prompt, max_tokens, **sampling)
        return answer | {"prompt_logprobs": first["choices"][0]["prompt_logprobs"]}

    def begin(self, prompt, **more):
        """The prefill side's reply, which says where it keeps the prompt's KV cache."""
        body = dict(prompt=prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        return post_json(self.prefill, "/v1/completions", body | more)

    def finish(self, first, prompt, max_tokens, **sampling):
        where = first["kv_transfer_params"]
        return self.decode.complete(prompt, max_tokens, kv_transfer_params=where, **sampling)


def connector(role):
    settings = {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_buffer_device": "cpu",
        "kv_load_failure_policy": "fail",  # or the decode side would prefill in silence
        "kv_connector_extra_config": {"kv_lease_duration": LIMIT_S},
    }
    return ["--kv-transfer-config", json.dumps(settings)]


@contextmanager
def start(model, prefill_arguments, decode_arguments, folder, most_engines=2):
    """Both start at once. Each DP engine adds its rank to the side channel's port."""
    sides = {"kv_producer": prefill_arguments, "kv_consumer": decode_arguments}
    port, servers = free_port(len(sides) * most_engines), []
    with ExitStack() as stack:
        for index, (role, own) in enumerate(sides.items()):
            (folder / role).mkdir()
            channel = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + index * most_engines)}
            with mock.patch.dict(os.environ, LOOPBACK | channel):
                server = serving.start(model, [*connector(role), *own], folder / role, wait=False)
                servers.append(stack.enter_context(server))
        for server in servers:
            server.wait_until_ready()
        yield Pair(*servers)
