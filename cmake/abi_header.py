"""Writes ep_plugin/abi.py as a C++ header.

usage: python cmake/abi_header.py FOLDER/abi.h
"""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

ABI = runpy.run_path(str(Path(__file__).parents[1] / "ep_plugin/abi.py"))

ENUMS = {
    "DType": ABI["DTYPES"],
    "Encoding": ABI["ENCODINGS"],
    "GgufFormat": ABI["GGUF_FORMATS"],
    "WgmmaFormat": ABI["WGMMA_FORMATS"],
    "Family": ABI["FAMILIES"],
    "Exchange": ABI["EXCHANGES"],
    "Phase": ABI["PHASES"],
    "Scoring": ABI["SCORINGS"],
}
STRUCTS = {
    "Counters": ABI["COUNTER_SHAPES"],
    "Mailbox": dict.fromkeys(ABI["MAILBOX_FIELDS"], ()),
}


def lines() -> Iterator[str]:
    yield "// Generated from ep_plugin/abi.py, which has the comments."
    yield from ("#pragma once", "#include <cstdint>", "namespace ep {")
    for name, value in ABI.items():
        constant = "k" + name.title().replace("_", "")
        if isinstance(value, int):
            yield f"constexpr int {constant} = {value};"
        elif isinstance(value, float):
            yield f"constexpr float {constant} = {value}f;"
    for name, members in ENUMS.items():
        yield f"enum class {name} : int {{ {', '.join(members)} }};"
    for name, shapes in STRUCTS.items():
        yield f"struct {name} {{"
        for field, shape in shapes.items():
            yield f"  uint64_t {field}{''.join(f'[{size}]' for size in shape)};"
        yield "};"
    yield "}  // namespace ep"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(f"{line}\n" for line in lines()))
