"""Saves processor time in each Python process that has tests/ on its PYTHONPATH."""

import gc
import os
import time

# At the default threshold, a quarter of the time to import torch and vLLM goes to collections.
gc.set_threshold(100_000)

# vLLM spins on this while it waits for a worker, which takes a whole core from the other tests.
os.sched_yield = lambda: time.sleep(0.0005)
