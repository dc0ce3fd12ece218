"""Latency histograms, from a worker's counters to the engine's /metrics."""
