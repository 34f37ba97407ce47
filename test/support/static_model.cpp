// A stock StaticModule under any planner options, which torch's Python bindings do not offer. Also
// the rewrite, for a machine that cannot build the Python package.
#include <torch/csrc/jit/runtime/static/impl.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "runtime/requests.h"

namespace {

class StaticModel : public torch::CustomClassHolder {
 public:
  StaticModel(const c10::IValue& module, bool outVariants, bool optimizeMemory, bool manageOutputs)
      : source_(module.toModule()),
        module_(source_.clone(/*inplace=*/true), /*is_frozen=*/true,
                {outVariants, optimizeMemory, manageOutputs}) {}

  c10::IValue run(const c10::IValue& arguments) {
    c10::IValue result =
        module_(recfuse::fitRequest(arguments.toTupleRef().elements().vec(), source_), {});
    if (!module_.opts().manage_output_tensors) return result;
    // The caller must be done with managed outputs before the next request.
    result = result.deepcopy();
    module_.runtime().deallocateOutputTensors();
    return result;
  }

 private:
  torch::jit::Module source_;
  torch::jit::StaticModule module_;
};

}  // namespace

TORCH_LIBRARY(recfuse_testing, library) {
  library.def("optimize", [](const c10::IValue& model, const c10::IValue& samples) {
    recfuse::OptimizeOptions options;
    for (const c10::IValue& sample : samples.toTupleRef().elements())
      options.samples.push_back(sample.toTupleRef().elements().vec());
    return c10::IValue(recfuse::optimize(model.toModule(), options).module._ivalue());
  });
  library.class_<StaticModel>("StaticModel")
      .def(torch::init<c10::IValue, bool, bool, bool>())
      .def("run", &StaticModel::run);
}
