"""Runs in each Python process that has tests/ on its PYTHONPATH, mostly to save processor time."""

import gc
import os
import time
from pathlib import Path

# Python runs only the first file of this name.
_hidden = Path(__file__).parents[1] / "integration/loopback/sitecustomize.py"
exec(compile(_hidden.read_text(), _hidden, "exec"), {"__name__": "loopback"})

# At the default threshold, a quarter of the time to import torch and vLLM goes to collections.
gc.set_threshold(100_000)

# vLLM spins on this while it waits for a worker, which takes a whole core from the other tests.
os.sched_yield = lambda: time.sleep(0.0005)
