"""One rank of offline data parallelism: python -m support.offline_dp DELAY_S OUT [vLLM's flags]

It generates once with its peer, and again after DELAY_S. OUT gets both answers' tokens.
"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":
    _, delay_s, out, *flags = sys.argv
    llm = LLM(**vars(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)))
    answers = []
    for pause_s in (0, float(delay_s)):
        time.sleep(pause_s)
        (result,) = llm.generate("late", SamplingParams(temperature=0, max_tokens=8))
        answers.append(list(result.outputs[0].token_ids))
    Path(out).write_text(json.dumps(answers))
    time.sleep(5)  # as vLLM's own example does, for the engines to pause before one exits
