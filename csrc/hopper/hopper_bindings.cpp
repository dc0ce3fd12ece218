// Python's view of hopper_api.h.
#include "bindings.h"
#include "hopper/hopper_api.h"

namespace py = pybind11;
using namespace py::literals;

namespace ep {

void bind_hopper(py::module_& m) {
  py::class_<WgmmaPart>(m, "WgmmaPart", py::module_local())
      .def(py::init([](Matrix first, Matrix second, Address inputs, Address input_scales,
                       Address out, Address out_scales, int rows, int cols) {
        return WgmmaPart{{first, second},
                         at<char>(inputs),
                         at<float>(input_scales),
                         at<char>(out),
                         at<float>(out_scales),
                         rows,
                         cols};
      }));
  py::class_<WgmmaHomes>(m, "WgmmaHomes", py::module_local())
      .def(py::init([](const py::list& buffers, int pairs, int first, int64_t row_bytes) {
        if (buffers.size() > kMaxRanks) throw std::invalid_argument("too many ranks");
        WgmmaHomes homes{{}, pairs, first};
        for (int i = 0; i < static_cast<int>(buffers.size()); ++i) {
          homes.out[i] = at<char>(buffers[i].cast<Address>() + (first - i * pairs) * row_bytes);
        }
        return homes;
      }));
  py::class_<WgmmaLaunch>(m, "WgmmaLaunch", py::module_local())
      .def(py::init<bool, int, int, int, bool>());
  m.def(
      "convert_inputs",
      [](const GroupArgs* grouping, Address x, Address out, Address scales, Address num_live,
         Address draws, int rows, int cols, int shared_rows, int format, Address stream) {
        convert_inputs({grouping ? *grouping : GroupArgs{}, at(x), at(out), at<float>(scales),
                        at<int32_t>(num_live), at<int32_t>(draws), rows, cols, shared_rows, 0, 0},
                       static_cast<WgmmaFormat>(format), stream);
      },
      "grouping"_a, "x"_a, "out"_a, "scales"_a, "num_live"_a, "draws"_a, "rows"_a, "cols"_a,
      "shared_rows"_a, "format"_a, "stream"_a, WithoutGil());
  m.def(
      "wgmma_matmul",
      [](GroupArgs grouping, WgmmaPart routed, const WgmmaPart* shared, bool gated, int topk,
         float limit, Address draws, Address progress, bool follows_routing, WgmmaLaunch launch,
         int format, Address stream, const WgmmaHomes* homes) {
        wgmma_matmul({grouping, routed, shared ? *shared : WgmmaPart{}, gated, topk, limit,
                      at<int32_t>(draws), at<int32_t>(progress), follows_routing, launch,
                      homes ? *homes : WgmmaHomes{}},
                     static_cast<WgmmaFormat>(format), stream);
      },
      "grouping"_a, "routed"_a, "shared"_a, "gated"_a, "topk"_a, "limit"_a, "draws"_a, "progress"_a,
      "follows_routing"_a, "launch"_a, "format"_a, "stream"_a, "homes"_a = nullptr, WithoutGil());
}

}  // namespace ep
