"""vllm.LLM with metrics.port: python -m support.offline MODEL PORT FOLDER

It generates at once, with no pause for a thread that polls, and leaves its scrape in FOLDER.
"""

import sys
import time
import urllib.request
from pathlib import Path

from integration.demo.latency import VISIBLE_WITHIN_S

PROMPT, ANSWER_TOKENS = [5, 6, 7, 8, 9], 6
NAME = 'a "model"\\ {of}\nmine'

if __name__ == "__main__":
    import torch
    from vllm import LLM, SamplingParams

    model, port, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    on_cpu = {} if torch.cuda.is_available() else {"enforce_eager": True, "dtype": "float32"}
    metrics = {"port": port, "per_layer": True, "per_expert": True}
    llm = LLM(
        model, served_model_name=NAME, max_model_len=256, max_num_seqs=4,
        gpu_memory_utilization=0.05, kv_cache_memory_bytes=2**27,
        additional_config={"ep_plugin": {"metrics": metrics}}, **on_cpu,
    )  # fmt: skip
    sampling = SamplingParams(max_tokens=ANSWER_TOKENS, ignore_eos=True)
    llm.generate({"prompt_token_ids": PROMPT}, sampling)
    time.sleep(VISIBLE_WITHIN_S)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    (folder / "scrape").write_bytes(opener.open(f"http://127.0.0.1:{port}/metrics").read())
