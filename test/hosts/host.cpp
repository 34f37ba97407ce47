// A libtorch server that has never heard of recfuse. Like Triton's PyTorch backend, it takes only
// tensors or one dict, fills that in the order of a hash map, wraps its own buffers with from_blob,
// wants tensors back, and calls one module from several threads, with torch's optimizer off.
//
//   host MODEL.pt CASES.pt [LIBRARY to dlopen]...
// CASES.pt is a list of (dict of tensors, tuple of the expected outputs).
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <iostream>
#include <unordered_map>

namespace {

using Inputs = std::unordered_map<std::string, at::Tensor>;

torch::jit::Stack argumentsOf(const torch::jit::Module& module, const Inputs& inputs) {
  const auto parameters =
      c10::ArrayRef(module.get_method("forward").function().getSchema().arguments()).slice(1);
  if (parameters.size() == 1 && parameters[0].type()->kind() == c10::TypeKind::DictType) {
    c10::Dict<std::string, at::Tensor> dict;
    for (const auto& [name, tensor] : inputs) dict.insert(name, tensor);
    return {dict};
  }
  TORCH_CHECK(parameters.size() == inputs.size(), "the model has another number of inputs");
  return c10::fmap(parameters, [&](const c10::Argument& parameter) -> c10::IValue {
    TORCH_CHECK(parameter.type()->kind() == c10::TypeKind::TensorType, "an input is no tensor");
    return inputs.at(parameter.name());
  });
}

int countRightAnswers(torch::jit::Module module, const c10::IValue& cases) {
  const c10::InferenceMode inference;
  torch::jit::setGraphExecutorOptimize(false);
  int right = 0;
  for (int round = 0; round < 5; ++round) {
    for (const c10::IValue& each : cases.toListRef()) {
      const auto& parts = each.toTupleRef().elements();
      std::vector<at::Tensor> buffers;
      Inputs request;
      for (const auto& entry : parts[0].toGenericDict()) {
        const at::Tensor& buffer = buffers.emplace_back(entry.value().toTensor().clone());
        request.emplace(entry.key().toStringRef(),
                        at::from_blob(buffer.data_ptr(), buffer.sizes(), buffer.options()));
      }
      const c10::IValue answer = module.forward(argumentsOf(module, request));
      const std::vector outputs =
          answer.isTuple() ? answer.toTupleRef().elements().vec() : std::vector{answer};
      const auto agree = [](const c10::IValue& ours, const c10::IValue& theirs) {
        return ours.toTensor().dim() > 0 && ours.toTensor().sizes() == theirs.toTensor().sizes() &&
               ours.toTensor().allclose(theirs.toTensor(), 1e-5, 1e-5);
      };
      right += std::ranges::equal(outputs, parts[1].toTupleRef().elements(), agree) ? 1 : 0;
    }
  }
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 3; i < argc; ++i) {
    if (dlopen(argv[i], RTLD_NOW) == nullptr) return 2;
  }
  try {
    const torch::jit::Module module = torch::jit::load(argv[1]);
    std::ifstream file(argv[2], std::ios::binary);
    const c10::IValue cases = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    std::array<std::future<int>, 4> threads;
    for (auto& thread : threads)
      thread = std::async(std::launch::async, countRightAnswers, module, cases);
    int right = 0;
    for (auto& thread : threads) right += thread.get();
    std::cout << right << " right answers\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
