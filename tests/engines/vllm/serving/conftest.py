import pickle

import pytest
from support import serving

REFERENCE = {"fp8": "fp8-dequantized", "mtp": "v3"}


@pytest.fixture
def served(tiny, tmp_path):
    def serve(model, arguments, folder=tmp_path, many_lengths=False):
        reference = tiny(REFERENCE.get(model, model))
        return serving.run(tiny(model), reference, arguments, folder, many_lengths)

    return serve


@pytest.fixture
def stock(served, made_once):
    """stock(model) is the run with the plugin installed and no flag."""

    def get(model):
        def make(folder):
            (folder / "run").write_bytes(pickle.dumps(served(model, [], folder)))

        return pickle.loads((made_once(f"stock-{model}", make) / "run").read_bytes())

    return get
