// The functional form of the fused ops, recfuse::NAME(str plan, ...) -> Tensor[], and beside it
// recfuse_outline::NAME, from which Python makes fake results of data-dependent size.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/core/op_family.h"

namespace recfuse {
namespace {

enum class Backend : uint8_t { Device, Meta, Autograd, Outline };

class BoxedOp final : public c10::OperatorKernel {
 public:
  BoxedOp(const OpFamily& family, Backend backend) : family_(family), backend_(backend) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const auto values = torch::jit::last(*stack, count);
    if (backend_ == Backend::Autograd && !Arguments(values).needGradients()) {
      const at::AutoDispatchBelowADInplaceOrView below;
      return op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    auto [results, unsized] = run(values[0].toStringRef(), Arguments(values.slice(1)));
    TORCH_CHECK(unsized.empty() || backend_ == Backend::Outline, op.schema().name(),
                ": the size of the result depends on data that meta tensors lack");
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(results));
    if (backend_ == Backend::Outline) stack->emplace_back(std::move(unsized));
  }

 private:
  Outline run(const std::string& plan, const Arguments& arguments) const {
    if (backend_ == Backend::Autograd && family_.spec().withGradient != nullptr) {
      if (auto results = family_.spec().withGradient(plan, arguments)) return {*results};
    }
    const auto kernel = family_.kernel(plan);
    if (backend_ == Backend::Device) return {kernel->runToList(arguments)};
    if (backend_ == Backend::Autograd) return {kernel->runReference(arguments)};
    return kernel->outline(arguments);
  }

  const OpFamily& family_;
  Backend backend_;
};

}  // namespace

void OpFamily::registerInDispatcher() {
  using c10::DispatchKey;
  const auto on = [&](DispatchKey key, Backend backend) {
    return torch::dispatch(
        key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedOp>(*this, backend)));
  };
  // torch.compile cannot take an op that both writes and returns a list.
  const std::vector<at::Tag> tags(writes() ? 0 : 1, at::Tag::pt2_compliant_tag);
  library_.def(torch::schema(schema(spec_.name, "Tensor[]").c_str(), aliasKind()),
               {tags.begin(), tags.end()});
  library_.impl(spec_.name, on(DispatchKey::CPU, Backend::Device));
  library_.impl(spec_.name, on(DispatchKey::CUDA, Backend::Device));
  library_.impl(spec_.name, on(DispatchKey::Meta, Backend::Meta));
  library_.impl(spec_.name, on(DispatchKey::Autograd, Backend::Autograd));
  outlines_.def(schema(spec_.name, "(Tensor[], int[])").c_str());
  outlines_.impl(spec_.name, on(DispatchKey::Meta, Backend::Outline));
}

}  // namespace recfuse
