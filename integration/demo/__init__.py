"""Serves a tiny DeepSeek with real vLLM and scores it. Behind `make demo` and the serving tests."""
