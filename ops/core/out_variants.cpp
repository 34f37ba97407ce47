// The Static Runtime form of every fused op: the same kernel, writing into planned outputs.
#include <torch/csrc/jit/runtime/static/ops.h>

#include "ops/core/node_plan.h"
#include "ops/core/op_family.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

void refuseDeviceTensors(const c10::IValue& value) {
  if (value.isList() && !value.toListRef().empty())
    return refuseDeviceTensors(value.toListRef()[0]);
  TORCH_CHECK(!value.isTensor() || value.toTensor().is_cpu(), "recfuse: got a tensor on ",
              value.toTensor().device(),
              ", but Static Runtime plans CPU memory only. Use the "
              "interpreter, or set enable_out_variant=false and optimize_memory=false.");
}

class OutVariant final : public jit::SROperatorFunctor {
 public:
  explicit OutVariant(const OpFamily& family) : family_(family) {}

  jit::SROperator Generate(jit::Node* node) override {
    const std::string* plan = constantPlan(node);
    if (plan == nullptr) return nullptr;
    return [kernel = family_.kernel(*plan, node->outputs().size()),
            name = std::string_view(family_.spec().name)](jit::ProcessedNode* call) {
      Arguments arguments;
      for (uint32_t i = 1; i < call->num_inputs(); ++i) {
        refuseDeviceTensors(call->Input(i));
        arguments.add(call->Input(i));
      }
      Outputs outputs(&call->Output(0));
      kernel->runCounted(name, arguments, outputs);
    };
  }

 private:
  const OpFamily& family_;
};

}  // namespace

void OpFamily::registerOutVariants() const {
  for (size_t count = 1; count <= spec_.maxOutputs; ++count) {
    const std::string name = fixedOpName(spec_.name, count);
    // The registry ends the process on a duplicate.
    if (jit::SROperatorRegistry()->Has(name)) continue;
    jit::SROperatorRegistry()->Register(name,
                                        [this] { return std::make_unique<OutVariant>(*this); });
  }
}

}  // namespace recfuse
