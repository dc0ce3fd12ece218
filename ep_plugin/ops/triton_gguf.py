"""Triton's side of ops/packed.py: one step of some rows of GGUF weights, dequantized.

Tensors here are [row, group, word], and the weights are read as 32-bit words. Codes are four signed
bytes in a word, for one half of each group at a time.
"""

import triton
import triton.language as tl

from ep_plugin.ops import packed
from ep_plugin.ops.packed import Scheme

PANEL = tl.constexpr(packed.PANEL)
STEP = tl.constexpr(packed.STEP)
PIECE_WORDS = tl.constexpr(packed.PANEL * packed.PIECE // 4)  # of all rows of a panel
LEVEL_WORDS = tl.constexpr(packed.LEVELS // 4)
TOP_NIBBLES = tl.constexpr(-0x0F0F0F10)
TOP_BYTE = tl.constexpr(-0x01000000)

HALF, HALF_AND_MINIMUM, SIX_BIT, INT8, Q2_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4, *_GRIDS = (
    tl.constexpr(int(scheme)) for scheme in Scheme
)
IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S = _GRIDS
_LAYOUTS = {layout.scheme: layout for layout in packed.LAYOUTS.values()}
RECORD_WORDS = tl.constexpr(tuple(_LAYOUTS[scheme].step_bytes // 4 for scheme in Scheme))
HEADER_SHORTS = tl.constexpr(tuple(_LAYOUTS[scheme].header_bytes // 2 for scheme in Scheme))


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _short(words: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(words + index // 2) >> index % 2 * 16 & 0xFFFF


@triton.jit
def _plain_codes(pieces: tl.tensor, PART: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    group, word = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    TOP: tl.constexpr = 2 if BITS < 4 else 4 if BITS < 8 else 8
    if TOP == 8:
        codes = tl.load(pieces + (2 * group + PART) * PIECE_WORDS + word)
    elif TOP == 4:
        codes = tl.load(pieces + group * PIECE_WORDS + word) << 4 - 4 * PART & TOP_NIBBLES
    else:
        codes = (tl.load(pieces + PART * PIECE_WORDS + group) >> 2 * word & 0x03030303) << 6
    for bit in tl.static_range(TOP, BITS):
        bits = tl.load(pieces + bit * PIECE_WORDS + group)
        codes |= (bits >> word + 4 * PART & 0x01010101) << 7 - bit
    return codes


@triton.jit
def _levels(codebook: tl.tensor, nibbles: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Those that the four lowest nibbles name, among the first 8 or 16."""
    codes = tl.zeros_like(nibbles)
    for i in tl.static_range(4):
        place = nibbles >> 4 * i
        four = tl.where(place & 4 == 0, tl.load(codebook), tl.load(codebook + 1))
        if COUNT == 16:
            upper = tl.where(place & 4 == 0, tl.load(codebook + 2), tl.load(codebook + 3))
            four = tl.where(place & 8 == 0, four, upper)
        codes |= (four >> (place & 3) * 8 & 255) << 8 * i
    return codes


@triton.jit
def _grid_codes(
    pieces: tl.tensor,
    record: tl.tensor,
    codebook: tl.tensor,
    PART: tl.constexpr,
    PIECES: tl.constexpr,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    group, word = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    octet = 2 * PART + word // 2
    byte = word if PIECES == 3 else octet
    index = tl.load(pieces + (PART * PIECE_WORDS if PIECES == 3 else 0) + group) >> 8 * byte & 255
    if PIECES == 1:
        nibbles = tl.load(record + group // 2) >> group % 2 * 4
        index |= (nibbles >> 8 * byte & 7) << 8
        signs = (nibbles >> (27 if SCHEME == IQ1_S else 8 * byte + 3) & 1) * 0x1111
    else:
        signs = tl.load(pieces + (PIECES - 1) * PIECE_WORDS + group)
        if SCHEME == IQ2_XS:
            index |= (signs >> 28 + byte & 1) << 8
        if SCHEME == IQ2_S:
            index |= (tl.load(record + 1) >> 8 * byte + 2 * group & 3) << 8
        elif SCHEME == IQ3_S:
            index |= (tl.load(record) >> 8 * byte + 2 * group + PART & 1) << 8
        else:
            signs = signs & 0x0FFFFFFF ^ signs << 4
        signs = signs >> octet + word % 2 * 16 & 0x1111
    entry = tl.load(codebook + LEVEL_WORDS + index)
    if PIECES == 3:
        ones = signs & 1 | signs << 4 & 0x100 | signs << 8 & 0x10000 | signs << 12 & 0x1000000
        codes = (entry ^ ones * 255) + ones
    else:
        codes = _levels(codebook, entry >> word % 2 * 16 | signs << 2, 8)
    return codes


@triton.jit
def _grid_scales(
    pieces: tl.tensor,
    record: tl.tensor,
    headers: tl.tensor,
    header: tl.tensor,
    step: tl.tensor,
    PART: tl.constexpr,
    PIECES: tl.constexpr,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    group = tl.arange(0, 4)[None, :, None]
    d = _short(headers, header)
    if SCHEME == IQ1_S:
        tops = tl.load(record + group // 2) >> group % 2 * 4
        factor = tops >> 3 & 1 | tops >> 10 & 2 | tops >> 17 & 4
    elif SCHEME == IQ1_M:
        words = headers + header // 2
        d = tl.load(words) >> 24 & 255 | tl.load(words + 1) >> 16 & 0xFF00
        factor = tl.load(words + step % 2) >> 6 * group + 3 * PART & 7
    elif SCHEME == IQ3_S:
        factor = _short(headers, header + 1 + step % 2) >> 4 * group & 15
    elif RECORD_WORDS[SCHEME] == 0:
        factor = tl.load(pieces + (PIECES - 1) * PIECE_WORDS + group) >> 28 & 15
    else:
        factor = tl.load(record) >> 8 * group + 4 * PART & 15
    UNIT: tl.constexpr = 1.0 if SCHEME == IQ3_S else 0.25 if SCHEME == IQ3_XXS else 0.125
    return _half(d) * UNIT * (2 * factor + 1).to(tl.float32)


@triton.jit
def _scales(
    record: tl.tensor,
    headers: tl.tensor,
    header: tl.tensor,
    step: tl.tensor,
    PART: tl.constexpr,
    SCHEME: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Of a format with a quant for each weight. The second is the minimum, where it has one."""
    group = tl.arange(0, 4)[None, :, None]
    minimum = 0.0
    if SCHEME == HALF_AND_MINIMUM:
        both = tl.load(record + group)
        scale, minimum = _half(both), -_half(both >> 16)
    elif SCHEME == SIX_BIT:
        words = headers + header // 2
        both, last = tl.load(words), tl.load(words + 3) >> group * 8
        factor, least = tl.load(words + 1) >> group * 8, tl.load(words + 2) >> group * 8
        factor = tl.where(step % 2 == 0, factor & 63, last & 15 | factor >> 2 & 48)
        least = tl.where(step % 2 == 0, least & 63, last >> 4 & 15 | least >> 2 & 48)
        scale, minimum = (
            _half(both) * factor.to(tl.float32),
            _half(both >> 16) * least.to(tl.float32),
        )
    elif SCHEME == INT8:
        factor = _short(record, group) << 24 - 8 * PART >> 24
        scale = _half(_short(headers, header)) * factor.to(tl.float32)
    elif SCHEME == Q2_K:
        both, byte = tl.load(headers + header // 2), _short(record, group) >> 8 * PART
        scale = _half(both) * (byte & 15).to(tl.float32)
        minimum = _half(both >> 16) * (byte >> 4 & 15).to(tl.float32)
    elif SCHEME == Q3_K:
        top = _short(headers, header + 1 + step % 2) >> 4 * group + 2 * PART & 3
        factor = tl.load(record) >> 8 * group + 4 * PART & 15 | top << 4
        scale = _half(_short(headers, header)) * (factor - 32).to(tl.float32)
    elif SCHEME == IQ4_XS:
        first, which = tl.load(headers + header // 2), step % 2 * 4 + group
        low = tl.load(headers + header // 2 + 1) >> 4 * which & 15
        scale = _half(first) * ((low | (first >> 16 + 2 * which & 3) << 4) - 32).to(tl.float32)
    elif SCHEME == MXFP4:
        power = tl.load(record) >> 8 * group & 255
        bits = tl.where(power < 2, power + 1 << 21, power - 1 << 23)
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = _half(_short(record, group))
    return scale, minimum


@triton.jit
def _load_half(
    panels: tl.tensor,
    places: tl.tensor,
    codebook: tl.tensor,
    step: tl.tensor,
    PART: tl.constexpr,
    steps: tl.tensor,
    PIECES: tl.constexpr,
    SCHEME: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The weights of one half of each group: [row, group, word, 2, 2]."""
    RECORD: tl.constexpr = RECORD_WORDS[SCHEME]
    HEADER: tl.constexpr = HEADER_SHORTS[SCHEME]
    pieces = panels + places * 4 + step * (PIECES * PIECE_WORDS)
    records = panels + steps * PIECES * PIECE_WORDS
    record = records + places * RECORD + step * (PANEL * RECORD)
    headers = records + steps * PANEL * RECORD + step // 2 * (PANEL * HEADER // 2)
    header = places * HEADER  # in 16 bits, from `headers`

    if SCHEME >= IQ1_S:
        codes = _grid_codes(pieces, record, codebook, PART, PIECES, SCHEME)
        scale = _grid_scales(pieces, record, headers, header, step, PART, PIECES, SCHEME)
    else:
        scale, minimum = _scales(record, headers, header, step, PART, SCHEME)
        if SCHEME >= IQ4_NL:
            offsets = tl.arange(0, 4)[None, :, None] * PIECE_WORDS + tl.arange(0, 4)[None, None, :]
            codes = _levels(codebook, tl.load(pieces + offsets) >> 16 * PART, 16)
        else:
            codes = _plain_codes(pieces, PART, PIECES)

    even, odd = tl.join(codes << 24, codes << 8), tl.join(codes << 16, codes)
    values = (tl.join(even, odd) & TOP_BYTE).to(tl.float32)
    values *= (scale * 2.0 ** (-24 if SCHEME >= IQ4_NL else PIECES - 32))[:, :, :, None, None]
    if SCHEME == HALF_AND_MINIMUM or SCHEME == SIX_BIT or SCHEME == Q2_K:  # noqa: SIM109
        values += (scale * (1 << PIECES - 1) - minimum)[:, :, :, None, None]
    return values.to(DTYPE)


@triton.jit
def load_step(
    panels: tl.tensor,
    places: tl.tensor,
    codebook: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    PIECES: tl.constexpr,
    SCHEME: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, 128]. Each row is given by the start of its panel and its place in that."""
    panels, places = panels[:, None, None], places[:, None, None]
    first = _load_half(panels, places, codebook, step, 0, steps, PIECES, SCHEME, DTYPE)
    second = _load_half(panels, places, codebook, step, 1, steps, PIECES, SCHEME, DTYPE)
    return tl.join(first, second).permute(0, 1, 5, 2, 3, 4).reshape(panels.shape[0], STEP)
