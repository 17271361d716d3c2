// The routes of one call. Working them out takes longer than moving a few rows, so those between
// CPU matrices are remembered, with their program, by all that they depend on but the batch size.
#pragma once

#include "copy/routing.h"
#include "copy/row_plan.h"
#include "runtime/operator.h"

namespace embmods {

// All that a routing depends on, besides its inputs. `author` tells the operators apart.
class Settings {
 public:
  template <class... Each>
  explicit Settings(const void* author, const Each&... each) {
    numbers.push_back(reinterpret_cast<intptr_t>(author));
    (add(each), ...);
  }

  c10::SmallVector<int64_t, 1024> numbers;

 private:
  void add(int64_t number) { numbers.push_back(number); }
  void add(std::optional<ScalarType> dtype) { add(dtype ? static_cast<uint8_t>(*dtype) : -1); }
  void add(IntArrayRef list) {
    add(length(list));
    numbers.append(list.begin(), list.end());
  }
};

struct PreparedRoutes {
  // With a program, they serve many calls, and the routing has the batch size of the first.
  Routing routing;
  std::optional<RowProgram> program;
  int64_t number = 0;  // Tells remembered routes apart.
};

class Routes {
 public:
  // `route` checks the arguments. It is not called where the same ones have passed before.
  Routes(TensorList inputs, Settings&& settings, c10::function_ref<Routing()> route);

  Tensors move() { return run(move_routes); }
  Tensors sum() { return run(sum_routes); }

  std::shared_ptr<const PreparedRoutes> prepared;

 private:
  bool read_matrices(Settings& settings);
  bool suits_program() const;
  Tensors run_program();
  Tensors run(Tensors (*general)(TensorList, const Routing&));

  TensorList inputs_;
  c10::SmallVector<Matrix, 128> matrices_;
};

// For an operator whose routes are `route(inputs, settings...)`.
template <auto route, class... Each>
Routes routes_by(TensorList inputs, const Each&... settings) {
  return Routes(inputs, Settings(reinterpret_cast<const void*>(route), settings...),
                [&] { return route(inputs, settings...); });
}

inline const Operator<Tensors(TensorList inputs, SymIntArrayRef routes, SymIntArrayRef sizes,
                              IntArrayRef ranks, IntArrayRef dtypes)>
    sum_routes_op("embmods::sum_routes");

// Turns the gradients of an operator's results into those of the routing's outputs.
using GradientViews = std::function<Tensors(const Tensors&)>;

// Records the reversed routes as the backward of `results`. These are the routing's outputs,
// unless `views` says how they relate. A tensor that is listed many times gets one gradient.
void record_routes(const char* name, TensorList inputs, TensorList results,
                   std::shared_ptr<const PreparedRoutes> routes, GradientViews views = nullptr);

}  // namespace embmods
