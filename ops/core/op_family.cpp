#include "ops/core/op_family.h"

#include <algorithm>

namespace recfuse {
namespace {

std::vector<const OpFamily*>& registeredFamilies() {
  static std::vector<const OpFamily*> families;
  return families;
}

}  // namespace

OpFamily::OpFamily(const OpSpec& spec)
    : spec_(spec),
      library_(torch::Library::FRAGMENT, "recfuse", std::nullopt, __FILE__, __LINE__),
      outlines_(torch::Library::FRAGMENT, "recfuse_outline", std::nullopt, __FILE__, __LINE__) {
  registeredFamilies().push_back(this);
  registerInDispatcher();
  registerNumberedOps();
  registerOutVariants();
}

const std::vector<const OpFamily*>& OpFamily::all() { return registeredFamilies(); }

const OpFamily& OpFamily::named(std::string_view name) {
  const auto found =
      std::ranges::find_if(all(), [&](const OpFamily* each) { return each->spec_.name == name; });
  TORCH_CHECK(found != all().end(), "recfuse: there is no op ", name);
  return **found;
}

std::shared_ptr<const FusedKernel> OpFamily::kernel(std::string_view plan) const {
  return kernels_.get(plan, [&] { return spec_.parse(plan); });
}

std::shared_ptr<const FusedKernel> OpFamily::kernel(std::string_view plan, size_t outputs) const {
  auto parsed = kernel(plan);
  TORCH_CHECK(parsed->outputCount() == outputs, "recfuse: damaged plan (", parsed->outputCount(),
              " outputs for ", fixedOpName(spec_.name, outputs), ")");
  return parsed;
}

}  // namespace recfuse
