"""vLLM's HTTP API, as far as `compare-servers` uses it, over a language model of bytes.
test_serving_trained.py runs the same client against real vLLM."""

import json
import math
import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

BOS = 256


def logprob(previous, token):
    """The token after the previous one has half of the probability, and the rest is even."""
    return math.log(0.5 if token == (previous + 1) % 256 else 0.5 / 255)


@dataclass
class StandIn:
    plugin: bool
    name: str = "toy"
    root: str = "/models/toy"
    context: int = 4096
    api_key: str | None = None
    encoding: str = "utf-8"  # its tokenizer
    # What is added to a log-probability, given the stage and the number of prompts in the request.
    error: Callable[[str, int], float] = lambda stage, prompts: 0.0
    best_step: int = 1  # from the previous token to the one that it reports as most likely
    replies: dict = field(default_factory=dict)  # by path: (status, bytes), or a function of ours
    completions: list = field(default_factory=list)  # the requests that it got
    address: str = ""

    def reply(self, path, headers, body):
        key = headers.get("Authorization")
        if path.startswith("/v1") and self.api_key and key != f"Bearer {self.api_key}":
            return 401, b'{"error":"Unauthorized"}'
        if isinstance(planted := self.replies.get(path), tuple):
            return planted
        if path == "/metrics":
            ours = 'ep_plugin_info{ep_rank="0"} 1\n' * self.plugin
            return 200, f"# ep_plugin_info{{\nvllm:num_requests_running 0\n{ours}".encode()
        if path == "/v1/models":
            card = {"id": self.name, "root": self.root, "max_model_len": self.context}
            document = {"data": [card, {"id": "tuned", "root": "/lora", "parent": self.name}]}
        elif body["model"] != self.name:
            return refusal(404, f"The model `{body['model']}` does not exist.")
        elif path == "/tokenize":
            tokens = [BOS] * body["add_special_tokens"] + [*body["prompt"].encode(self.encoding)]
            document = {"tokens": tokens}
        elif max(map(len, body["prompt"])) + body["max_tokens"] > self.context:
            return refusal(400, f"This model's maximum context length is {self.context} tokens.")
        else:
            self.completions.append(body)
            document = {"choices": [self._choice(body, i) for i in range(len(body["prompt"]))]}
        if planted:
            planted(document)
        return 200, json.dumps(document).encode()

    def _choice(self, body, index):
        prompt, draw = body["prompt"][index], random.Random(index)
        answer = [draw.randrange(256) for _ in range(body["max_tokens"])]
        tokens, rows = prompt + answer, [None]
        for place in range(1, len(tokens)):
            previous, token = tokens[place - 1 : place + 1]
            error = self.error("decode" if place > len(prompt) else "prefill", len(body["prompt"]))
            best = (previous + self.best_step) % 256
            rows.append({best: math.log(0.6)} | {token: logprob(previous, token) + error})
        return {
            "index": index,
            "token_ids": answer,
            "prompt_logprobs": [
                row and {token: {"logprob": value} for token, value in row.items()}
                for row in rows[: len(prompt)]
            ],
            "logprobs": {
                "top_logprobs": [
                    {f"token_id:{token}": value for token, value in row.items()}
                    for row in rows[len(prompt) :]
                ]
            },
        }


def refusal(status, message):
    return status, json.dumps({"error": {"message": message, "code": status}}).encode()


@contextmanager
def running(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            status, data = stand_in.reply(self.path, self.headers, body)
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stand_in.address = f"127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
