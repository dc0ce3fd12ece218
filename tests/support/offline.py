"""examples/offline.py, and then a scrape of its metrics.port while its engine still lives:
python -m support.offline EXAMPLE PORT SCRAPE_FILE [the example's arguments]
"""

import runpy
import sys
import urllib.request
from pathlib import Path

from integration.demo.latency import settled

if __name__ == "__main__":
    _, example, port, scrape, *arguments = sys.argv
    sys.argv = [example, *arguments]
    alive = runpy.run_path(example, run_name="__main__")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = settled(
        lambda path: opener.open(f"http://127.0.0.1:{port}{path}").read().decode(), ranks=1
    )
    Path(scrape).write_bytes(text.encode())
