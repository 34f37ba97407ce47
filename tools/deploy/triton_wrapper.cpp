#include <fmt/ranges.h>

#include <set>

#include "passes/module/state_copier.h"
#include "runtime/compare/outcomes.h"
#include "runtime/model_file.h"
#include "tools/deploy/triton.h"
#include "tools/deploy/triton_pack.h"

namespace recfuse {
namespace {

using Kind = c10::TypeKind;
// One place of the requests or the results, in each sample.
using Seen = std::vector<IValue>;

[[noreturn]] void refuse(const std::string& place, std::string_view reason) {
  throw Error(fmt::format("Triton cannot serve this model, since {} {}.", place, reason));
}

// The items of a container, each with its key or index.
std::vector<std::pair<IValue, Seen>> itemsOf(const Seen& containers, const std::string& place) {
  const auto entriesOf = [](const IValue& container) {
    c10::impl::GenericDict entries(c10::AnyType::get(), c10::AnyType::get());
    if (container.isGenericDict()) return container.toGenericDict();
    for (const IValue& item : container.isList() ? container.toListRef()
                                                 : container.toTupleRef().elements().asArrayRef())
      entries.insert(static_cast<int64_t>(entries.size()), item);
    return entries;
  };
  std::vector<std::pair<IValue, Seen>> items;
  for (const auto& entry : entriesOf(containers[0])) items.emplace_back(entry.key(), Seen());
  for (const IValue& container : containers) {
    const auto entries = entriesOf(container);
    const auto isThere = [&](const auto& item) { return entries.contains(item.first); };
    if (entries.size() != items.size() || !std::ranges::all_of(items, isThere))
      refuse(place, "has other items in one sample than in another. Give samples that agree");
    for (auto& [key, seen] : items) seen.push_back(entries.at(key));
  }
  return items;
}

bool isContainer(const IValue& value) {
  return value.isList() || value.isTuple() || value.isGenericDict();
}

bool holdsTensor(const IValue& value) {
  if (value.isTensor() || value.isObject()) return true;
  if (!isContainer(value)) return false;
  return std::ranges::any_of(itemsOf({value}, ""),
                             [](const auto& item) { return holdsTensor(item.second[0]); });
}

void requireOneKind(const Seen& seen, const std::string& place) {
  for (const IValue& each : seen) {
    if (each.isObject()) {
      refuse(place, fmt::format("is a {}, and its PyTorch backend passes only tensors. Export a "
                                "forward that builds or unpacks it",
                                each.type()->repr_str()));
    }
    if (each.tagKind() != seen[0].tagKind() ||
        (each.isTensor() && (each.toTensor().dtype() != seen[0].toTensor().dtype() ||
                             each.toTensor().dim() != seen[0].toTensor().dim())))
      refuse(place,
             "has another type or rank in one sample than in another. Give samples that agree");
  }
}

std::string labelOf(const IValue& key, const TypePtr& container) {
  const auto* tuple = container->castRaw<c10::TupleType>();
  if (tuple != nullptr && tuple->schema() != nullptr)
    return tuple->schema()->arguments()[key.toInt()].name();
  return key.isString() ? key.toStringRef() : c10::str(key);
}

TypePtr typeOfItem(const TypePtr& container, const IValue& key) {
  return container->kind() == Kind::TupleType ? container->containedType(key.toInt())
                                              : container->containedTypes().back();
}

TypePtr withoutNone(const TypePtr& type) {
  return type->kind() == Kind::OptionalType ? type->containedType(0) : type;
}

// Writes the wrapper's forward. The model's keys and values enter it as attributes, never as text.
class Wrapper {
 public:
  Wrapper(const jit::Module& model, c10::Device device, bool packs)
      : device_(device),
        packs_(packs),
        result_{jit::Module(c10::QualifiedName("__torch__.recfuse.ForTriton"))} {
    result_.module.register_attribute("training", c10::BoolType::get(), false);
    result_.module.register_module("model", model);
  }

  void takeArguments(c10::ArrayRef<c10::Argument> parameters, const std::vector<Request>& samples) {
    size_t carriers = 0;
    for (const IValue& argument : samples[0]) {
      carriers += holdsTensor(argument) ? 1 : 0;
      takesDict_ = takesDict_ || (holdsTensor(argument) && !argument.isTensor());
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      const Seen seen = c10::fmap(samples, [&](const Request& sample) { return sample[i]; });
      const bool isTheDict =
          carriers == 1 && holdsTensor(seen[0]) &&
          *parameters[i].type() ==
              *c10::DictType::create(c10::StringType::get(), c10::TensorType::get());
      const std::string& name = parameters[i].name();
      arguments_.push_back(argument(seen, parameters[i].type(), name, isTheDict));
      // The backend fills its dict in the order of a hash map, and the model may iterate it.
      if (isTheDict) adapt("puts {} in the order of the samples", name);
      if (holdsTensor(seen[0]) && !seen[0].isTensor() && !isTheDict)
        adapt("builds {} from named tensors", name);
      if (seen[0].isTensor() && parameters[i].type()->kind() != Kind::TensorType)
        adapt("always takes {} as a tensor", name);
    }
    if (packs_) adapt("unpacks {} inputs from one tensor for each dtype", result_.inputs.size());
    if (result_.inputs.empty()) refuse("forward", "takes no tensor");
  }

  void takeResults(const Seen& results, const TypePtr& type) {
    const auto isTensor = [](const TypePtr& each) { return each->kind() == Kind::TensorType; };
    if (!isTensor(type) &&
        (type->kind() != Kind::TupleType || !std::ranges::all_of(type->containedTypes(), isTensor)))
      adapt("returns the tensors of the {} as a tuple", type->repr_str());
    output(results, type, "result", "");
    if (result_.outputs.empty()) refuse("forward", "returns no tensor");
  }

  // Of the keys of a dict, between two samples.
  bool ordersDiffer() const { return ordersDiffer_; }

  TritonModel finish() && {
    if (result_.adaptations.empty()) {
      result_.module = result_.module.attr("model").toModule();
      return std::move(result_);
    }
    if (packs_) {
      result_.packed = std::move(result_.inputs);
      const PackLayout layout(result_.packed);
      result_.inputs = layout.packs();
      lines_.insert(lines_.begin(), layout.unpackingCode());
    }
    const auto parameter = [](const Port& port) { return port.name + ": Tensor"; };
    result_.module.define(fmt::format(
        "def forward(self, {}):\n{}  result = self.model.forward({})\n  return ({},)\n",
        takesDict_ && !packs_
            ? "inputs: Dict[str, Tensor]"
            : fmt::format("{}", fmt::join(c10::fmap(result_.inputs, parameter), ", ")),
        fmt::join(lines_, ""), fmt::join(arguments_, ", "), fmt::join(returned_, ", ")));
    return std::move(result_);
  }

 private:
  template <class... Args>
  void adapt(fmt::format_string<Args...> text, Args&&... args) {
    result_.adaptations.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  std::string constant(const IValue& value, const TypePtr& type) {
    const std::string name = fmt::format("c{}", result_.module.type()->numAttributes());
    result_.module.register_attribute(name, type, value);
    return "self." + name;
  }

  // Returns the expression for it. The items of a `bare` dict are named by their keys alone.
  std::string argument(const Seen& seen, const TypePtr& declared, const std::string& name,
                       bool bare = false) {
    requireOneKind(seen, name);
    if (seen[0].isTensor()) return input(seen, name);
    if (!holdsTensor(seen[0])) return fixed(seen, declared, name);
    const TypePtr type = withoutNone(declared);
    if (type->kind() == Kind::UnionType || type->kind() == Kind::AnyType)
      refuse(name, "has no one type. Export a forward that takes tensors");
    const auto keysOf = [&](const IValue& each) {
      return c10::fmap(itemsOf({each}, name), [](const auto& item) { return item.first; });
    };
    for (const IValue& each : seen) ordersDiffer_ |= keysOf(each) != keysOf(seen[0]);
    std::vector<std::string> parts;
    for (const auto& [key, item] : itemsOf(seen, name)) {
      const std::string part =
          argument(item, typeOfItem(type, key), (bare ? "" : name + ".") + labelOf(key, type));
      parts.push_back(seen[0].isGenericDict() ? constant(key, key.type()) + ": " + part : part);
    }
    if (seen[0].isTuple()) return fmt::format("({},)", fmt::join(parts, ", "));
    std::string variable = fmt::format("v{}", lines_.size());
    lines_.push_back(fmt::format("  {}: {} = {}{}{}\n", variable, type->annotation_str(),
                                 seen[0].isList() ? '[' : '{', fmt::join(parts, ", "),
                                 seen[0].isList() ? ']' : '}'));
    return variable;
  }

  std::string input(const Seen& seen, const std::string& name) {
    if (!names_.insert(name).second) refuse(name, "would name two inputs. Rename one");
    result_.inputs.push_back(
        {name, c10::fmap(seen, [](const IValue& each) { return each.toTensor(); })});
    std::string read = packs_ ? fmt::format("i{}", result_.inputs.size() - 1)
                       : takesDict_
                           ? fmt::format("inputs[{}]", constant(name, c10::StringType::get()))
                           : name;
    if (seen[0].toTensor().dim() > 0) return read;
    adapt("takes {} with the shape [1]", name);
    return read + ".squeeze(0)";
  }

  std::string fixed(const Seen& seen, const TypePtr& type, const std::string& name) {
    const IValue value = seen[0].isDevice() ? IValue(device_) : seen[0];
    if (!value.isDevice() &&
        std::ranges::any_of(seen, [&](const IValue& each) { return each != value; })) {
      refuse(name,
             "is no tensor, and differs between the samples. Export a forward that takes it "
             "as a tensor");
    }
    adapt("fixes {} at {:.60}", name, c10::str(value));
    return constant(value, type);
  }

  void output(const Seen& seen, const TypePtr& declared, std::string read,
              const std::string& name) {
    const std::string place = name.empty() ? "the result" : "the result's " + name;
    requireOneKind(seen, place);
    if (seen[0].isNone()) return;
    const TypePtr type = withoutNone(declared);
    if (type != declared) read = fmt::format("torch._unwrap_optional({})", read);
    if (isContainer(seen[0]) && type->kind() != Kind::UnionType && type->kind() != Kind::AnyType) {
      for (const auto& [key, item] : itemsOf(seen, place)) {
        output(item, typeOfItem(type, key),
               fmt::format("{}[{}]", read,
                           seen[0].isGenericDict() ? constant(key, key.type()) : c10::str(key)),
               (name.empty() ? "" : name + "_") + labelOf(key, type));
      }
      return;
    }
    if (type->kind() != Kind::TensorType)
      refuse(place, fmt::format("is a {}. Return it as a tensor", type->repr_str()));
    if (seen[0].toTensor().dim() == 0) adapt("returns {} with the shape [1]", place);
    returned_.push_back(seen[0].toTensor().dim() == 0 ? read + ".unsqueeze(0)" : read);
    result_.outputs.push_back(
        {outputName(name), c10::fmap(seen, [](const IValue& each) { return each.toTensor(); })});
  }

  // The backend reads the position in the tuple from after the first "__".
  std::string outputName(const std::string& label) const {
    std::string name;
    for (const char letter : label) {
      if (letter != '_' || !name.ends_with('_')) name += letter;
    }
    if (name.ends_with('_')) name.pop_back();
    const bool isNumber = name.find_first_not_of("0123456789_") == std::string::npos;
    return fmt::format("{}__{}", isNumber ? "output" : name, result_.outputs.size());
  }

  c10::Device device_;
  bool packs_;
  TritonModel result_;
  bool takesDict_ = false;
  bool ordersDiffer_ = false;
  std::set<std::string> names_;
  std::vector<std::string> lines_;
  std::vector<std::string> arguments_;
  std::vector<std::string> returned_;
};

void requireSameResults(const TritonModel& model) {
  std::vector<Tensors> requests;
  for (size_t i = 0; i < model.inputs[0].seen.size(); ++i)
    requests.push_back(sampleOf(model.inputs, i));
  const auto areAlike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.allclose(b, 1e-4, 1e-5, /*equal_nan=*/true);
  };
  for (size_t i = 0; const auto& results : callAsTriton(model, requests)) {
    if (!results || !std::ranges::equal(*results, sampleOf(model.outputs, i++), areAlike))
      refuse("its results",
             "depend on the order of a dict, which differs between the samples. Give samples that "
             "agree");
  }
}

}  // namespace

TritonModel fitForTriton(const jit::Module& module, const std::vector<Request>& samples,
                         c10::Device device, bool packs) {
  const c10::FunctionSchema& schema = module.get_method("forward").function().getSchema();
  Wrapper wrapper(module, device, packs);
  wrapper.takeArguments(c10::ArrayRef(schema.arguments()).slice(1), samples);
  const c10::Device here = isAvailable(device) ? device : c10::kCPU;
  Seen results;
  // On a copy, so that the saved model's state is not that after the samples.
  jit::Module copy = inEvalMode(movedTo(StateCopier().copy(module._ivalue()).toModule(), here));
  for (const Outcome& outcome :
       Runner([&] { return copy; }, [&](const jit::Module&) { return samples; }, here).run()) {
    if (outcome.error) {
      throw Error(fmt::format("request {} raises: {}. Give requests that the model accepts.",
                              results.size(), *outcome.error));
    }
    results.push_back(outcome.result);
  }
  wrapper.takeResults(results, schema.returns()[0].type());
  const bool ordersDiffer = wrapper.ordersDiffer();
  TritonModel fitted = std::move(wrapper).finish();
  fitted.trialDevice = here;
  if (ordersDiffer) requireSameResults(fitted);
  return fitted;
}

}  // namespace recfuse
