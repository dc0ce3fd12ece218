"""Generates text with vLLM in this program, the MoE layers running on the plugin.

python examples/offline.py MODEL [--prompt TEXT]... [vLLM's engine flags]
"""

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

if __name__ == "__main__":  # vLLM's workers import this file again
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.add_argument("path", metavar="MODEL")
    parser.add_argument("--prompt", action="append")
    parser.add_argument("--max-tokens", type=int, default=32)
    # This is all that the plugin needs: LLM(MODEL, additional_config={"ep_plugin": {}})
    parser.set_defaults(additional_config={"ep_plugin": {}})
    settings = vars(parser.parse_args())
    settings["model"] = settings.pop("path")
    prompts = settings.pop("prompt") or ["The capital of France is", "def fibonacci(n):"]
    sampling = SamplingParams(temperature=0, max_tokens=settings.pop("max_tokens"))

    llm = LLM(**settings)
    for result in llm.generate(prompts, sampling):
        answer = result.outputs[0]
        print(f"{result.prompt!r} -> {answer.text!r} ({len(answer.token_ids)} tokens)")
