"""Output tokens per second of real `vllm serve`, with the plugin and without it."""
