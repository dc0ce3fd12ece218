// What the bindings call. Plain C++: pointers and a stream, no GPU or torch headers.
// Shapes, types and strides are checked in ep_plugin/ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ep {

enum class DType : int { kBFloat16, kFloat16, kFloat32 };
enum class Encoding : int { kPlain, kOcp, kFnuz };  // of a token: as it is, or one of two FP8s

// runtime.cu: memory and facts of the current device

const char* backend();
int runtime_major();
const char* device_type();  // torch's name for the memory that the kernels work on
int wave_size();
int clock_khz();  // zero if unknown

void* allocate_shared(size_t bytes);  // zeroed, and fit for peers to map
void free_shared(void* memory);
std::string export_shared(void* memory);
void* import_shared(const std::string& handle);
void close_imported(void* memory);

void* allocate_pinned(size_t bytes);  // zeroed host memory that kernels can reach
void free_pinned(void* memory);

// Waits for `stream` alone, and leaves another thread's graph capture intact.
void copy_to_host(void* host, const void* device, size_t bytes, uintptr_t stream);

// timer.cu: metrics. The layout is mirrored in ep_plugin/metrics/counters.py.

constexpr int kMaxRanks = 16;
constexpr int kMaxLayers = 128, kBatchClasses = 4, kRoutes = 32;

// Buckets are one unit wide up to 4 us. From there each doubling has 16, up to nine minutes.
constexpr uint64_t kBucketUnitNs = 125;
constexpr int kOctaveBits = 4, kBuckets = 464;

enum Timed : int { kTimedDispatch, kTimedExperts, kTimedCombine, kTimedLayer, kTimed };

struct Series {
  uint64_t buckets[kBuckets];
  uint64_t total_ns;
};

struct LayerCounters {
  uint64_t totals[kTimed];  // each phase's nanoseconds, and then the calls
  uint64_t expert_tokens;
};

// Those of one rank. Its layers run one after another, so they share the moments.
struct Counters {
  uint64_t began, delivered, computed;  // the clock at the start of each phase
  uint64_t ns_per_tick_q16;             // fixed point, 16 fractional bits
  uint64_t ended;
  uint64_t tokens, invalid_ids, nonfinite, sent_bytes[2];
  uint64_t wait_ticks[kMaxRanks];  // by the peer that came last
  uint64_t routes[kRoutes];
  LayerCounters layers[kMaxLayers];
  Series series[kTimed][kBatchClasses];
};

// A kernel's part in measuring one phase of one layer. What is null is not done.
struct Span {
  uint64_t *start, *end;  // get the clock
  Counters* counters;
  uint64_t* per_expert;  // [num_experts], by local place
  int num_experts, batch, layer;
  bool alone;  // nothing is dispatched, so the experts are the whole layer
};

struct Routing {
  const int32_t* ids;         // [num_pairs]
  const int32_t* expert_map;  // [num_global], or null where ids are local already
  int num_pairs, topk, num_global, num_local;
};

// Bytes between this rank and others, out in dispatch and back in combine.
struct Traffic {
  uint64_t fixed_out, fixed_back;  // whatever the routing
  uint64_t row_out, row_back;      // for each token and each other rank that it goes to
  int rank, experts_per_rank;      // where rows are found from ids; else zero
};

struct MarkArgs {
  uint32_t* count;     // gains one. The span opens if it is then odd, and closes if it is even
  uint64_t* position;  // pinned host memory: gets the count above the tag
  uint32_t tag;
  Span span;
};

struct TallyArgs {
  Span span;
  Routing routing;
  Traffic traffic;
  const void* out;  // the layer's output
  int64_t num_values;
  bool counts_load;  // the ids are those that this rank's experts were given
  bool ends_layer;   // the ids are this rank's own
  int id_blocks;     // set by tally()
};

void stamp(Span span, uintptr_t stream);
void mark(MarkArgs args, uintptr_t stream);
void tally(TallyArgs args, DType dtype, uintptr_t stream);
void preload_tally_kernels();

// pairs.cu: (token, slot) pairs around the grouped matmuls

constexpr int kMaxLocalExperts = 1024, kBand = 8;

// Consecutive grouped pairs of one expert. Unused tiles have no rows.
struct alignas(16) Tile {
  int32_t expert, first_row, num_rows;
  int16_t place, band;  // an expert's tiles come in bands of up to kBand: this one's place and size
};

struct GroupArgs {
  const int32_t* ids;         // [num_pairs]
  const int32_t* expert_map;  // [num_global], or null where ids are local already
  int32_t* pair_expert;       // out [num_pairs]: the local expert, or -1
  int32_t* grouped_pairs;     // out [num_pairs]: the live pairs, by expert
  int32_t* num_live;          // out [1]
  Tile* tiles;                // out [max_tiles]
  int num_pairs, num_global, num_local, tile_rows, max_tiles;
  Span span;  // opened
};

// Up to this many pairs, each block of a narrow Hopper matmul sorts them for itself, and the sum
// that follows has a kernel of its own.
constexpr int kFewPairs = 64;

struct SumArgs {
  const void* pair_rows;       // [num_tokens * topk, hidden]
  const int32_t* pair_expert;  // [num_tokens * topk]
  void* out;                   // [num_tokens, hidden]
  int num_tokens, topk, hidden;
  Span span;
  Routing routing;  // what pair_expert came from; is counted, and may stand in for it
  int route;        // in a call's last chunk, which counts it and may end the layer; else -1
  const float* pair_weights;  // [num_tokens * topk], or null where the rows are weighted
  int census_blocks, parts;   // set by sum_pairs()
};

void group_pairs(GroupArgs args, uintptr_t stream);
void sum_pairs(SumArgs args, DType dtype, uintptr_t stream);

// q8.cu, matvec.cu and mma.cu: packed GGUF weights times Q8_1 activations

constexpr int kMatvecTileRows = 16;
constexpr int kMmaTileRows = 64;

enum class Format : int { kQ4_0, kQ5_0, kQ8_0, kQ4_K, kQ5_K, kQ6_K };

struct PackedMatrix {
  const uint8_t* data;
  Format format;
};

// 128 activations: four groups of Q8_1, with FP32 where ggml has FP16, which outliers overflow.
struct alignas(16) Q8Step {
  int8_t codes[128];
  float scales[4];
  float sums[4];  // of the group's quantized values
};

struct PrepareArgs {
  GroupArgs grouping;  // without tiles, only pair_expert is written
  const void* x;       // [rows, cols]
  Q8Step* inputs;      // out [rows, steps]
  int rows, cols;
};

struct Q8Work {
  const Q8Step* inputs;  // [num_inputs, steps]
  const int32_t* pair_expert;
  const int32_t* grouped_pairs;
  const Tile* tiles;  // or null, and then each pair is a tile
  int num_tiles, num_inputs, pairs_per_input, rows, steps;
};

struct SwigluArgs {
  Q8Work work;
  PackedMatrix gate, up;
  float limit;
  Q8Step* out;  // [num_pairs, rows / 128 rounded up]
};

struct ProductArgs {
  Q8Work work;
  PackedMatrix matrix;
  const float* pair_weights;  // [num_pairs] after a SwiGLU kernel; null after prepare_q8()
  void* out;                  // [num_pairs, rows]
  DType dtype;
};

void prepare_q8(PrepareArgs args, DType dtype, uintptr_t stream);
void matvec_swiglu(SwigluArgs args, uintptr_t stream);
void matvec_product(ProductArgs args, uintptr_t stream);
void mma_swiglu(SwigluArgs args, uintptr_t stream);
void mma_product(ProductArgs args, uintptr_t stream);

// fp8.cu: the FP8 wire

struct Fp8Rows {
  void* values;   // [rows, cols]
  void* codes;    // [rows, cols]
  float* scales;  // [rows, cols / 128 rounded up]
  int rows, cols;
  Encoding encoding;
};

struct DequantizeArgs {
  Fp8Rows rows;
  const int32_t* ids;  // [rows, topk]: a row whose ids are all negative is left out
  int topk;
  Span span;  // opened
};

void quantize_wire(Fp8Rows rows, DType dtype, uintptr_t stream);
void dequantize_wire(DequantizeArgs args, DType dtype, uintptr_t stream);

// peer.cu: dispatch and combine over peer-mapped memory

constexpr int kFlagStride = 128;  // bytes: a cache line for each writer
constexpr int kFlagBytes = 2 * kMaxRanks * kFlagStride;

enum class Family : int { kLowLatency, kHighThroughput };
enum Stage : int { kSend = 1, kReceive = 2 };
enum Phase : int { kDispatch = 0, kCombine = 1 };
enum Fault : int { kNoFault = 0, kTimeout = 1, kDisagreement = 2 };

// In this rank's device memory, so that a replayed graph sees the current round.
struct PeerState {
  uint32_t round, finished_blocks, faults;
};

// In pinned host memory, which the host can use while a kernel spins and after it traps.
// Mirrored in ep_plugin/transports/peer/watchdog.py.
struct Mailbox {
  uint64_t timeout_ticks, grace_ticks, reported;     // written by the host
  uint64_t fault, phase, peer, own_flag, peer_flag;  // written by a kernel, `fault` last
  uint64_t long_wait;  // while a kernel is in one: its phase plus one, above the round's tag
};

// One rank's view of one round.
struct Round {
  char* arenas[kMaxRanks];  // each starts with kFlagBytes of flags
  PeerState* state;
  Mailbox* mailbox;
  uint32_t* routes;  // [num_tokens]: a bit for each rank that the token went to
  uint32_t tag;      // what all ranks must agree on: layer, family and bound
  int rank, num_ranks, num_tokens, bound, stages;
  int row_bytes;  // before any quantization; a multiple of 16
  Span span;
};

struct DispatchArgs {
  Round round;
  const void* x;          // [num_tokens, row_bytes]
  const int32_t* ids;     // [num_tokens, topk]
  const float* weights;   // [num_tokens, topk]
  const int32_t* owners;  // [num_experts]: the rank that holds each expert
  int topk, num_experts;
  Encoding encoding;
  size_t x_offset, scales_offset, ids_offset, weights_offset;  // within an arena
};

struct CombineArgs {
  Round round;
  void* out;                       // [num_tokens, row_bytes]
  const char* results[kMaxRanks];  // an allocation of each rank's, with the same rows as its arena
  Traffic traffic;
};

struct Geometry {
  Family family;
  int blocks, warps;
};

void preload_peer_kernels();
int resident_peer_blocks(Phase phase, Family family, DType dtype, bool quantized, int warps);
void peer_dispatch(DispatchArgs args, DType dtype, Geometry geometry, uintptr_t stream);
void peer_combine(CombineArgs args, DType dtype, Geometry geometry, uintptr_t stream);

}  // namespace ep
