"""The one source of the numbers and layouts that Python and the C++ kernels share.

The build writes them to abi.h with cmake/abi_header.py, where MAX_RANKS becomes kMaxRanks. It has
neither torch nor this package, so this module imports only the standard library.
"""

from typing import Literal, get_args

# Each tuple of names is also a C++ enum. A kernel is given a name's index.
DTYPES = ("bfloat16", "float16", "float32")
ENCODINGS = ("plain", "float8_e4m3fn", "float8_e4m3fnuz", "fp4")  # of a token on the wire
GGUF_FORMATS = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_nl", "iq4_xs"),
    "ggml_mxfp4",
)
WGMMA_FORMATS = (
    *("dense", "fp8_block", "fp8_channel", "mxfp4", "mxfp4_fp8"),
    *("int4", "int4_symmetric", "int4_fp16", "nvfp4"),
    *GGUF_FORMATS,
)
Family = Literal["ll", "ht"]  # low latency, and high throughput
FAMILIES: tuple[Family, ...] = get_args(Family)
Exchange = Literal["dispatch", "combine"]
EXCHANGES: tuple[Exchange, ...] = get_args(Exchange)
Phase = Literal["dispatch", "experts", "combine"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]  # of a router's logits
SCORINGS: tuple[Scoring, ...] = get_args(Scoring)

MAX_BLOCK_THREADS = 1024
PACK_BYTES = 16  # a thread loads this many at once, so rows start on multiples of it
FP8_BLOCK, MXFP4_BLOCK = 128, 32  # values under one scale
NVFP4_BLOCK = 16
RECORD_ROWS = 8  # of a panel of INT4's or NVFP4's scales
FP8_UNIT = 16  # a thread converts this many values, so rows are multiples of it
FP8_MIN_AMAX = 1e-10  # keeps the scale of an all-zero group above zero

# csrc/comm
MAX_RANKS = 16
MAX_TOPK = 32  # a lane for each slot, in the narrowest wave
FLAG_STRIDE = 128  # bytes: a cache line for each writer
FLAG_BYTES = len(EXCHANGES) * MAX_RANKS * FLAG_STRIDE
SEND, RECEIVE = 1, 2  # an exchange runs both stages at once, or SEND and then RECEIVE
STATE_WORDS = 3  # of ep::PeerState; the first is the round number
FAULT_TIMEOUT, FAULT_DISAGREEMENT = 1, 2
MAILBOX_FIELDS = (  # 64 bits each
    *("timeout_ticks", "grace_ticks", "reported"),  # written by the host
    *("fault", "phase", "other_rank", "own_flag", "other_flag"),  # by a kernel, `fault` last
    "long_wait",  # while a kernel is in one: its exchange plus one, above the round's tag
)

# csrc/pairs, csrc/gguf and csrc/hopper
MAX_LOCAL_EXPERTS = 1024
TILE_WORDS = 4  # of ep::Tile
FEW_PAIRS = 64  # up to this many, each block of a narrow wgmma matmul sorts them for itself
PANEL_ROWS, STEP_COLS, GROUP_COLS = 32, 128, 32  # of packed GGUF weights
Q8_STEP_BYTES = 176  # of ep::Q8Step
MATVEC_TILE_ROWS, MMA_TILE_ROWS = 16, 64
WGMMA_NARROW_PAIRS = 16  # a narrow block's tile
WGMMA_STEP = 128  # of the intermediate size; the hidden size is a multiple of two steps
WGMMA_SLAB = 1024  # columns of down's results that a chunk always has room for

# csrc/router and csrc/decode
FEW_TOKENS = 8  # up to this many, a matmul only reads its weights, and has a kernel of its own
MATVEC_TOKENS, MATVEC_PAIRS = 31, 128  # a block has a lane for each token, and a thread a pair
MAX_GATE_COLS, MAX_ROUTER_EXPERTS = 8192, 512

# csrc/metrics
WHOLE_LAYER = len(PHASES)  # where a layer's own time stands, after those of its phases
MAX_LAYERS = 128  # the last stands for all later ones too
MAX_ROUTES = 32
BATCH_LIMITS = (8, 64, 512)  # tokens
BATCH_CLASSES = len(BATCH_LIMITS) + 1
# Buckets are one unit wide up to 4 us. From there each doubling has 16, up to nine minutes.
BUCKET_UNIT_NS, OCTAVE_BITS, BUCKETS = 125, 4, 464
COUNTER_SHAPES: dict[str, tuple[int, ...]] = {  # of one rank, in 64-bit words
    "phase_starts": (len(PHASES),),  # the clock, in the latest layer
    "ns_per_tick_q16": (),  # fixed point, 16 fractional bits
    "ended": (),  # the clock
    "tokens": (),
    "invalid_ids": (),
    "nonfinite": (),
    "sent_bytes": (len(EXCHANGES),),
    "wait_ticks": (MAX_RANKS,),  # by the rank that came last
    "routes": (MAX_ROUTES,),
    "layer_totals": (MAX_LAYERS, WHOLE_LAYER + 1),  # each phase's nanoseconds, and then the calls
    "expert_tokens": (MAX_LAYERS,),
    "total_ns": (WHOLE_LAYER + 1, BATCH_CLASSES),
    "buckets": (WHOLE_LAYER + 1, BATCH_CLASSES, BUCKETS),
}
