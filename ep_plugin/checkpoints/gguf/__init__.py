"""Reads models from GGUF files, for any engine. All but `paths` needs the `gguf` extra."""
