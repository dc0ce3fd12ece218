// Python's view of hopper_api.h.
#include "bindings.h"
#include "hopper/hopper_api.h"

namespace py = pybind11;

namespace ep {

void bind_hopper(py::module_& m) {
  py::class_<WgmmaLayer>(m, "WgmmaLayer", py::module_local())
      .def(py::init([](ExpertMatrices routed, ExpertMatrices shared, int format, int format_of_down,
                       int hidden, float limit, Routing routing, Address x, Address x_scales,
                       Address weights, Address out, Span span, bool opens, int route,
                       int64_t scratch_limit, int tile_rows, int stages, int blocks, int burst,
                       bool reads_once, bool even_tiles) {
        if (routing.num_pairs < 1 || routing.num_local > kMaxLocalExperts) {
          throw std::invalid_argument("there are no pairs, or too many local experts");
        }
        const WgmmaLaunch launch{tile_rows > kWgmmaNarrowPairs, stages, blocks, burst, reads_once};
        return WgmmaLayer{routed,
                          shared,
                          static_cast<WgmmaFormat>(format),
                          static_cast<WgmmaFormat>(format_of_down),
                          hidden,
                          limit,
                          routing,
                          at<char>(x),
                          at<float>(x_scales),
                          at<float>(weights),
                          at(out),
                          span,
                          opens,
                          route,
                          scratch_limit,
                          tile_rows,
                          even_tiles,
                          launch};
      }))
      .def("send_home",
           [](WgmmaLayer& layer, const py::list& buffers, int pairs, int first) {
             if (buffers.size() > kMaxRanks) throw std::invalid_argument("too many ranks");
             layer.homes = {{}, pairs, first};
             for (int i = 0; i < static_cast<int>(buffers.size()); ++i) {
               const int64_t offset = int64_t{first - i * pairs} * 2 * layer.hidden;
               layer.homes.out[i] = at<char>(buffers[i].cast<Address>() + offset);
             }
           })
      .def("scratch_bytes", &wgmma_scratch_bytes);
  m.def("wgmma_experts", &wgmma_experts, WithoutGil());
}

}  // namespace ep
