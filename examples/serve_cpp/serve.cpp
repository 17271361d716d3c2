// Runs the model that train_dlrm.py saved, with no Python, and prints one probability a line.
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// A request as torch.save wrote it, turned into the arguments of the model's forward.
std::vector<c10::IValue> read_request(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const auto request = torch::jit::pickle_load(bytes).toGenericDict();
  const auto tensors = [&](const char* name) {
    c10::List<at::Tensor> list;
    for (const auto& entry : request.at(name).toListRef()) list.push_back(entry.toTensor());
    return list;
  };
  return {tensors("ids"), tensors("offsets"), request.at("user_bags"), request.at("item_bags")};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: serve EMBMODS_LIBRARY model.pt sample.pt");

  // Loading the library registers its operators, so this comes before loading the model.
  if (!dlopen(argv[1], RTLD_NOW)) throw std::runtime_error(dlerror());
  torch::jit::Module model = torch::jit::load(argv[2]);

  c10::InferenceMode no_gradients;
  const at::Tensor clicks = model.forward(read_request(argv[3])).toTensor().cpu();
  for (const at::Tensor& click : clicks.unbind()) std::printf("%.9g\n", click.item<double>());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
