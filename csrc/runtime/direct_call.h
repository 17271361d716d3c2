// Lets the Python binding call any operator by its C++ signature. torch's own way boxes every
// argument first, which takes longer than a small call itself.
#pragma once

#include "runtime/torch.h"

namespace embmods {

// One call from Python. Each `read` takes the next argument, and fails unless it is of the plainest
// type that fits. Lists are borrowed, and last as long as the caller.
class Caller {
 public:
  virtual bool read(Tensor& value) = 0;
  virtual bool read(TensorList& value) = 0;
  virtual bool read(IntArrayRef& value) = 0;
  virtual bool read(int64_t& value) = 0;
  virtual bool read(double& value) = 0;
  virtual bool read(bool& value) = 0;
  virtual bool read(ScalarType& value) = 0;
  virtual bool read(std::string_view& value) = 0;
  virtual bool read(std::vector<std::vector<int64_t>>& value) = 0;
  virtual bool read(std::vector<std::vector<std::string>>& value) = 0;
  // Takes the next argument only if it is None.
  virtual bool skip_none() = 0;

  bool read(SymInt& value) {
    int64_t number = 0;
    if (!read(number)) return false;
    value = number;
    return true;
  }

  bool read(SymIntArrayRef& value) {
    IntArrayRef numbers;
    if (!read(numbers) || !std::all_of(numbers.begin(), numbers.end(), SymInt::check_range)) {
      return false;
    }
    value = c10::fromIntArrayRefUnchecked(numbers);
    return true;
  }

  template <class T>
  bool read(std::optional<T>& value) {
    return skip_none() || read(value.emplace());
  }

  // Runs the operator, and lets other Python threads run meanwhile.
  virtual void run(c10::function_ref<void()> body) = 0;

  // The result, if there is one.
  virtual void write(Tensor result) = 0;
  virtual void write(Tensors result) = 0;
  virtual void write_tuple(Tensors result) = 0;

  template <class... Each>
  void write(std::tuple<Each...> result) {
    Tensors tensors;
    tensors.reserve(sizeof...(Each));
    std::apply([&](Each&... each) { (tensors.push_back(std::move(each)), ...); }, result);
    write_tuple(std::move(tensors));
  }

 protected:
  ~Caller() = default;
};

// Returns false, having done nothing, if an argument could not be read.
using DirectCall = std::function<bool(Caller&)>;
using DirectCalls = std::map<std::string, DirectCall>;

extern "C" C10_EXPORT DirectCalls* embmods_direct_calls();

// The call still goes through the dispatcher, so autograd, tracers and the profiler see it.
template <class Result, class... Parameters>
void add_direct_call(const std::string& name, Result (*)(Parameters...)) {
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow(("embmods::" + name).c_str(), "")
                      .typed<Result(Parameters...)>();
  (*embmods_direct_calls())[name] = [op](Caller& caller) {
    const auto read_and_run = [&](auto&... arguments) {
      if (!(caller.read(arguments) && ...)) return false;
      if constexpr (std::is_void_v<Result>) {
        caller.run([&] { op.call(arguments...); });
      } else {
        Result result;
        caller.run([&] { result = op.call(arguments...); });
        caller.write(std::move(result));
      }
      return true;
    };
    std::tuple<std::decay_t<Parameters>...> arguments;
    return std::apply(read_and_run, arguments);
  };
}

}  // namespace embmods
