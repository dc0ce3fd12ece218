"""Reads DeepSeek from GGUF files, for any engine. It needs the `gguf` extra."""
