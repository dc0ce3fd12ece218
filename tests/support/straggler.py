"""Makes rank 1 of a vLLM server late: --worker-extension-cls support.straggler.Straggler

While the file that SWITCH names exists, that rank sleeps before each MoE layer. The server needs
--enforce-eager, as a replayed graph runs no Python.
"""

import os
import time
from pathlib import Path

SWITCH = "EP_PLUGIN_TEST_STRAGGLER_SWITCH"
DELAY_S = 0.02


class Straggler:
    def init_worker_extension(self):
        from vllm.distributed import get_ep_group

        from ep_plugin.layer import RoutedLayer

        switch, call = Path(os.environ[SWITCH]), RoutedLayer.__call__

        def late(*args, **kwargs):
            if switch.exists():
                time.sleep(DELAY_S)
            return call(*args, **kwargs)

        if get_ep_group().rank_in_group == 1:
            RoutedLayer.__call__ = late
