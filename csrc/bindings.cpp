// Python's view of each folder's *_api.h. Those are plain C++: pointers and a stream, no GPU or
// torch headers. Shapes, types and strides are checked in ep_plugin/ops.
//
// The folders share this file, because pybind11 takes seconds to compile for each one that has it.
#include "bindings.h"

#include <pybind11/stl.h>

#include <stdexcept>
#include <vector>

#include "comm/comm_api.h"
#include "common/device_runtime.h"
#include "decode/decode_api.h"
#include "gguf/gguf_api.h"
#include "metrics/metrics_api.h"
#include "pairs/pairs_api.h"
#include "router/router_api.h"

namespace py = pybind11;
using namespace py::literals;

namespace ep {
namespace {

Address address_of(void* memory) { return reinterpret_cast<Address>(memory); }

void bind_runtime(py::module_& m) {
  m.attr("BACKEND") = backend();
  m.attr("RUNTIME_MAJOR") = runtime_major();
  m.attr("DEVICE_TYPE") = device_type();
  m.def("wave_size", &wave_size);
  m.def("clock_khz", &clock_khz);
  m.def("allocate_shared", [](size_t bytes) { return address_of(allocate_shared(bytes)); });
  m.def("free_shared", [](Address memory) { free_shared(at(memory)); });
  m.def("export_shared", [](Address memory) { return py::bytes(export_shared(at(memory))); });
  m.def("import_shared",
        [](const std::string& handle) { return address_of(import_shared(handle)); });
  m.def("close_imported", [](Address memory) { close_imported(at(memory)); });
  m.def("allocate_pinned", [](size_t bytes) { return address_of(allocate_pinned(bytes)); });
  m.def("free_pinned", [](Address memory) { free_pinned(at(memory)); });
  m.def(
      "copy_to_host",
      [](Address host, Address device, size_t bytes, Address stream) {
        copy_to_host(at(host), at(device), bytes, stream);
      },
      "host"_a, "device"_a, "bytes"_a, "stream"_a, WithoutGil());
}

void bind_metrics(py::module_& m) {
  m.attr("COUNTER_BYTES") = sizeof(Counters);
  py::class_<Span>(m, "Span", py::module_local())
      .def(py::init([](Address start, Address end, Address counters, Address per_expert,
                       int num_experts, int batch, int layer, bool alone) {
             return Span{at<uint64_t>(start),
                         at<uint64_t>(end),
                         at<Counters>(counters),
                         at<uint64_t>(per_expert),
                         num_experts,
                         batch,
                         layer,
                         alone};
           }),
           "start"_a = 0, "end"_a = 0, "counters"_a = 0, "per_expert"_a = 0, "num_experts"_a = 0,
           "batch"_a = 0, "layer"_a = 0, "alone"_a = false);
  py::class_<Routing>(m, "Routing", py::module_local())
      .def(py::init([](Address ids, Address expert_map, int num_pairs, int topk, int num_global,
                       int num_local) {
             return Routing{at<int32_t>(ids), at<int32_t>(expert_map), num_pairs, topk, num_global,
                            num_local};
           }),
           "ids"_a = 0, "expert_map"_a = 0, "num_pairs"_a = 0, "topk"_a = 0, "num_global"_a = 0,
           "num_local"_a = 0);
  py::class_<Traffic>(m, "Traffic", py::module_local())
      .def(py::init<uint64_t, uint64_t, uint64_t, uint64_t, int, int>());
  py::class_<IdLayout>(m, "IdLayout", py::module_local())
      .def(py::init([](int row_words, int slot_words, Address padding) {
        return IdLayout{row_words, slot_words, at<uint8_t>(padding)};
      }));
  m.def("preload_metrics_kernels", &preload_metrics_kernels);
  m.def(
      "count_layer",
      [](Span span, Routing routing, IdLayout layout, Traffic traffic, Address starts, Address out,
         int64_t num_values, bool counts_load, bool ends_layer, int dtype, Address stream) {
        count_layer({span, routing, layout, traffic, at<uint64_t>(starts), at(out), num_values,
                     counts_load, ends_layer, 0},
                    static_cast<DType>(dtype), stream);
      },
      "span"_a, "routing"_a, "layout"_a, "traffic"_a, "starts"_a, "out"_a, "num_values"_a,
      "counts_load"_a, "ends_layer"_a, "dtype"_a, "stream"_a, WithoutGil());
  m.def("stamp", &stamp, "span"_a, "stream"_a, WithoutGil());
  m.def(
      "mark",
      [](Address count, Address position, uint32_t tag, Span span, Address stream) {
        mark({at<uint32_t>(count), at<uint64_t>(position), tag, span}, stream);
      },
      "count"_a, "position"_a, "tag"_a, "span"_a, "stream"_a, WithoutGil());
}

void bind_pairs(py::module_& m) {
  py::class_<GroupArgs>(m, "GroupArgs", py::module_local())
      .def(py::init([](Address ids, Address expert_map, Address pair_expert, Address grouped_pairs,
                       Address num_live, Address tiles, int num_pairs, int num_global,
                       int num_local, int tile_rows, int max_tiles, Span span) {
             if (num_local > kMaxLocalExperts)
               throw std::invalid_argument("too many local experts");
             return GroupArgs{at<int32_t>(ids),
                              at<int32_t>(expert_map),
                              at<int32_t>(pair_expert),
                              at<int32_t>(grouped_pairs),
                              at<int32_t>(num_live),
                              at<Tile>(tiles),
                              num_pairs,
                              num_global,
                              num_local,
                              tile_rows,
                              max_tiles,
                              span};
           }),
           "ids"_a, "expert_map"_a, "pair_expert"_a, "grouped_pairs"_a, "num_live"_a, "tiles"_a,
           "num_pairs"_a, "num_global"_a, "num_local"_a, "tile_rows"_a, "max_tiles"_a, "span"_a);
  m.def("group_pairs", &group_pairs, WithoutGil());
  m.def(
      "sum_pairs",
      [](Address pair_rows, Address pair_expert, Address out, int num_tokens, int topk, int hidden,
         int dtype, Span span, Routing routing, int route, Address pair_weights,
         Address shared_rows, Address stream) {
        sum_pairs(
            {at(pair_rows), at<int32_t>(pair_expert), at(out), num_tokens, topk, hidden, hidden,
             span, routing, true, route, at<float>(pair_weights), at(shared_rows), 0, 0},
            static_cast<DType>(dtype), stream);
      },
      "pair_rows"_a, "pair_expert"_a, "out"_a, "num_tokens"_a, "topk"_a, "hidden"_a, "dtype"_a,
      "span"_a, "routing"_a, "route"_a, "pair_weights"_a = 0, "shared_rows"_a = 0, "stream"_a,
      WithoutGil());
}

void bind_router(py::module_& m) {
  m.def(
      "gate_logits",
      [](Address x, Address gate, Address logits, int dtype, int tokens, int experts, int hidden,
         Address stream) {
        gate_logits(
            {at(x), at(gate), at(logits), static_cast<DType>(dtype), tokens, experts, hidden},
            stream);
      },
      "x"_a, "gate"_a, "logits"_a, "dtype"_a, "tokens"_a, "experts"_a, "hidden"_a, "stream"_a,
      WithoutGil());
  m.def(
      "choose_experts",
      [](Address logits, Address bias, Address padding, Address weights, Address ids, int tokens,
         int experts, int topk, int groups, int kept_groups, int scoring, bool renormalize,
         float scale, int dtype, Address stream) {
        choose_experts({at(logits), at<float>(bias), at<uint8_t>(padding), at<float>(weights),
                        at<int32_t>(ids), tokens, experts, topk, groups, kept_groups,
                        static_cast<Scoring>(scoring), renormalize, scale, 0},
                       static_cast<DType>(dtype), stream);
      },
      "logits"_a, "bias"_a, "padding"_a, "weights"_a, "ids"_a, "tokens"_a, "experts"_a, "topk"_a,
      "groups"_a, "kept_groups"_a, "scoring"_a, "renormalize"_a, "scale"_a, "dtype"_a, "stream"_a,
      WithoutGil());
}

void bind_decode(py::module_& m) {
  py::class_<Matrix>(m, "Matrix", py::module_local())
      .def(py::init([](Address data, int64_t expert_stride, int64_t row_stride, Address scales,
                       int64_t scales_expert_stride, int64_t scales_row_stride,
                       int64_t scales_step_stride) {
        return Matrix{at<char>(data),       at<char>(scales),  expert_stride,     row_stride,
                      scales_expert_stride, scales_row_stride, scales_step_stride};
      }));
  py::class_<ExpertMatrices>(m, "ExpertMatrices", py::module_local())
      .def(py::init<>())
      .def(py::init<Matrix, Matrix, Matrix, int>());
  py::class_<DecodeArgs>(m, "DecodeArgs", py::module_local())
      .def(py::init([](ExpertMatrices routed, ExpertMatrices shared, Address routed_middle,
                       Address shared_middle, Routing routing, Address weights, Address x,
                       Address out, int tokens, int hidden, float limit, Span span, int route,
                       int units) {
             return DecodeArgs{
                 {{shared, at<uint16_t>(shared_middle)}, {routed, at<uint16_t>(routed_middle)}},
                 routing,
                 at<float>(weights),
                 at<uint16_t>(x),
                 at<uint16_t>(out),
                 tokens,
                 hidden,
                 limit,
                 span,
                 route,
                 units,
                 false};
           }),
           "routed"_a, "shared"_a, "routed_middle"_a, "shared_middle"_a, "routing"_a, "weights"_a,
           "x"_a, "out"_a, "tokens"_a, "hidden"_a, "limit"_a, "span"_a, "route"_a, "units"_a);
  m.def(
      "matvec_experts",
      [](DecodeArgs args, int format, int encoding, Address stream) {
        matvec_experts(args, static_cast<WgmmaFormat>(format), static_cast<Encoding>(encoding),
                       stream);
      },
      WithoutGil());
#if defined(EP_WITH_HOPPER) || defined(EP_PLATFORM_OVERRIDE)
  m.def(
      "decode_experts",
      [](DecodeArgs args, int format, Address stream) {
        decode_experts(args, static_cast<WgmmaFormat>(format), stream);
      },
      WithoutGil());
#endif
}

void bind_gguf(py::module_& m) {
  py::class_<PackedMatrix>(m, "PackedMatrix", py::module_local())
      .def(py::init([](Address data, Address codebook, int codebook_pieces, int format) {
        return PackedMatrix{at<uint8_t>(data), at<char>(codebook), codebook_pieces,
                            static_cast<GgufFormat>(format)};
      }));
  py::class_<Q8Work>(m, "Q8Work", py::module_local())
      .def(py::init([](Address inputs, Address pair_expert, Address grouped_pairs, Address tiles,
                       int num_tiles, int num_inputs, int pairs_per_input, int rows, int steps) {
             return Q8Work{at<Q8Step>(inputs),
                           at<int32_t>(pair_expert),
                           at<int32_t>(grouped_pairs),
                           at<Tile>(tiles),
                           num_tiles,
                           num_inputs,
                           pairs_per_input,
                           rows,
                           steps};
           }),
           "inputs"_a, "pair_expert"_a, "grouped_pairs"_a, "tiles"_a, "num_tiles"_a, "num_inputs"_a,
           "pairs_per_input"_a, "rows"_a, "steps"_a);
  m.def(
      "prepare_q8",
      [](GroupArgs grouping, Address x, Address inputs, int rows, int cols, int dtype,
         Address stream) {
        prepare_q8({grouping, at(x), at<Q8Step>(inputs), rows, cols}, static_cast<DType>(dtype),
                   stream);
      },
      "grouping"_a, "x"_a, "inputs"_a, "rows"_a, "cols"_a, "dtype"_a, "stream"_a, WithoutGil());
  m.def(
      "q8_swiglu",
      [](Q8Work work, PackedMatrix gate, PackedMatrix up, float limit, Address out, bool mma,
         Address stream) {
        (mma ? mma_swiglu : matvec_swiglu)({work, gate, up, limit, at<Q8Step>(out)}, stream);
      },
      "work"_a, "gate"_a, "up"_a, "limit"_a, "out"_a, "mma"_a, "stream"_a, WithoutGil());
  m.def(
      "q8_product",
      [](Q8Work work, PackedMatrix matrix, Address pair_weights, Address out, int dtype, bool mma,
         Address stream) {
        (mma ? mma_product : matvec_product)(
            {work, matrix, at<float>(pair_weights), at(out), static_cast<DType>(dtype)}, stream);
      },
      "work"_a, "matrix"_a, "pair_weights"_a, "out"_a, "dtype"_a, "mma"_a, "stream"_a,
      WithoutGil());
}

void bind_wire(py::module_& m) {
  py::class_<WireRows>(m, "WireRows", py::module_local())
      .def(py::init(
               [](Address values, Address codes, Address scales, int rows, int cols, int encoding) {
                 return WireRows{at(values), at(codes), at(scales),
                                 rows,       cols,      static_cast<Encoding>(encoding)};
               }),
           "values"_a, "codes"_a, "scales"_a, "rows"_a, "cols"_a, "encoding"_a);
  m.def(
      "quantize_wire",
      [](WireRows rows, int dtype, Address stream) {
        quantize_wire(rows, static_cast<DType>(dtype), stream);
      },
      WithoutGil());
  m.def(
      "dequantize_wire",
      [](WireRows rows, Address ids, int topk, Span span, int dtype, Address stream) {
        dequantize_wire({rows, at<int32_t>(ids), topk, span}, static_cast<DType>(dtype), stream);
      },
      "rows"_a, "ids"_a, "topk"_a, "span"_a, "dtype"_a, "stream"_a, WithoutGil());
}

Round make_round(const std::vector<Address>& arenas, Address state, Address mailbox, Address routes,
                 uint32_t tag, int rank, int num_tokens, int bound, int stages, int row_bytes,
                 Span span) {
  if (arenas.size() > kMaxRanks) throw std::invalid_argument("too many ranks");
  const auto num_ranks = static_cast<int>(arenas.size());
  Round round{{},
              at<PeerState>(state),
              at<Mailbox>(mailbox),
              at<uint32_t>(routes),
              tag,
              rank,
              num_ranks,
              num_tokens,
              bound,
              stages,
              row_bytes,
              span};
  for (int i = 0; i < num_ranks; ++i) round.arenas[i] = at<char>(arenas[i]);
  return round;
}

void bind_peer(py::module_& m) {
  m.def("preload_peer_kernels", &preload_peer_kernels);
  py::class_<Round>(m, "Round", py::module_local())
      .def(py::init(&make_round), "arenas"_a, "state"_a, "mailbox"_a, "routes"_a, "tag"_a, "rank"_a,
           "num_tokens"_a, "bound"_a, "stages"_a, "row_bytes"_a, "span"_a);
  py::class_<Geometry>(m, "Geometry", py::module_local())
      .def(py::init([](int family, int blocks, int warps) {
        if (blocks < 1 || warps < 1) throw std::invalid_argument("a launch needs blocks and warps");
        return Geometry{static_cast<Family>(family), blocks, warps};
      }));
  py::class_<Slots>(m, "Slots", py::module_local())
      .def(py::init([](Address ids, Address weights, Address owners, int topk, int num_experts) {
        return Slots{at<int32_t>(ids), at<float>(weights), at<int32_t>(owners), topk, num_experts};
      }));
  m.def("resident_peer_blocks", [](int phase, int family, int dtype, int encoding, int warps) {
    return resident_peer_blocks(static_cast<Exchange>(phase), static_cast<Family>(family),
                                static_cast<DType>(dtype), static_cast<Encoding>(encoding), warps);
  });
  m.def(
      "peer_dispatch",
      [](Round round, Address x, Address ids, Address weights, Address owners, int topk,
         int num_experts, int encoding, size_t x_offset, size_t scales_offset, size_t ids_offset,
         size_t weights_offset, int dtype, Geometry geometry, Address stream) {
        peer_dispatch({round, at(x), at<int32_t>(ids), at<float>(weights), at<int32_t>(owners),
                       topk, num_experts, static_cast<Encoding>(encoding), x_offset, scales_offset,
                       ids_offset, weights_offset},
                      static_cast<DType>(dtype), geometry, stream);
      },
      "round"_a, "x"_a, "ids"_a, "weights"_a, "owners"_a, "topk"_a, "num_experts"_a, "encoding"_a,
      "x_offset"_a, "scales_offset"_a, "ids_offset"_a, "weights_offset"_a, "dtype"_a, "geometry"_a,
      "stream"_a, WithoutGil());
  m.def(
      "peer_combine",
      [](Round round, Address out, const std::vector<Address>& results, Traffic traffic,
         const Slots* slots, int dtype, Geometry geometry, Address stream) {
        CombineArgs args{round, at(out), {}, traffic, slots ? *slots : Slots{}};
        for (int i = 0; i < round.num_ranks; ++i) args.results[i] = at<char>(results.at(i));
        peer_combine(args, static_cast<DType>(dtype), geometry, stream);
      },
      "round"_a, "out"_a, "results"_a, "traffic"_a, "slots"_a, "dtype"_a, "geometry"_a, "stream"_a,
      WithoutGil());
}

}  // namespace

void bind(py::module_& module) {
  bind_runtime(module);
  bind_metrics(module);
  bind_pairs(module);
  bind_router(module);
  bind_decode(module);
  bind_gguf(module);
  bind_wire(module);
  bind_peer(module);
}

}  // namespace ep
