"""Throughput and time to first token of real `vllm serve`, with the plugin and without it."""
