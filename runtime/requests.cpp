#include "runtime/requests.h"

#include <fmt/ranges.h>
#include <torch/custom_class.h>

#include <algorithm>

#include "passes/module/tensor_copier.h"
#include "runtime/saved_values.h"

namespace recfuse {
namespace {

using Kind = c10::TypeKind;

std::optional<c10::ArrayRef<IValue>> itemsOf(const IValue& value) {
  if (value.isList()) return value.toListRef();
  return value.isTuple() ? std::optional(value.toTupleRef().elements().asArrayRef()) : std::nullopt;
}

c10::ArrayRef<c10::Argument> parametersOf(const jit::Module& module) {
  return c10::ArrayRef(module.get_method("forward").function().getSchema().arguments()).slice(1);
}

std::string signatureOf(const jit::Module& module) {
  const auto describe = [](const c10::Argument& parameter) {
    return parameter.name() + ": " + parameter.type()->repr_str();
  };
  return fmt::format("forward({})", fmt::join(c10::fmap(parametersOf(module), describe), ", "));
}

// Pickled containers carry no element types, and objects belong to the classes of another module.
class Fitter {
 public:
  explicit Fitter(std::optional<c10::Device> copyTo) : copyTo_(copyTo) {}

  IValue fit(const IValue& value, const TypePtr& type, const std::string& place) {
    const Kind kind = type->kind();
    const auto items = itemsOf(value);
    if (value.isTensor() && c10::TensorType::get()->isSubtypeOf(*type))
      return copyTo_ ? tensors_.copy(value.toTensor(), *copyTo_) : value;
    if (kind == Kind::FloatType && value.isInt()) return static_cast<double>(value.toInt());
    if (kind == Kind::DeviceObjType && value.isString()) return fitDevice(value, place);
    if (kind == Kind::OptionalType && !value.isNone())
      return fit(value, type->containedType(0), place);
    if (kind == Kind::ListType && items) return fitList(*items, type->containedType(0), place);
    if (kind == Kind::TupleType && items && items->size() == type->containedTypeSize())
      return fitTuple(*items, type, place);
    if (kind == Kind::DictType && (value.isGenericDict() || value.isTuple()))
      return fitDict(value, type, place);
    if (kind == Kind::ClassType && value.isObject() && value.type() != type)
      return fitObject(value, type, place);
    if (value.type()->isSubtypeOf(*type))
      return copyTo_ && value.isObject() ? fitObject(value, value.type(), place) : value;
    for (const TypePtr& choice :
         kind == Kind::UnionType ? type->containedTypes() : c10::ArrayRef<TypePtr>()) {
      try {
        return fit(value, choice, place);
      } catch (const Error&) {
        continue;
      }
    }
    throw Error(fmt::format("{} should be {}, but is {}", place, type->repr_str(),
                            value.isGenericDict() ? "a dict"
                            : value.isList()      ? "a list"
                                                  : value.type()->repr_str()));
  }

 private:
  static IValue fitDevice(const IValue& name, const std::string& place) {
    try {
      return c10::Device(name.toStringRef());
    } catch (const c10::Error&) {
      throw Error(fmt::format("{} should be a device, but is '{}'", place, name.toStringRef()));
    }
  }

  IValue fitList(c10::ArrayRef<IValue> items, const TypePtr& element, const std::string& place) {
    c10::impl::GenericList list(element);
    for (const IValue& item : items)
      list.push_back(fit(item, element, fmt::format("{}[{}]", place, list.size())));
    return list;
  }

  IValue fitTuple(c10::ArrayRef<IValue> items, const TypePtr& type, const std::string& place) {
    std::vector<IValue> elements;
    for (const IValue& item : items)
      elements.push_back(fit(item, type->containedType(elements.size()),
                             fmt::format("{}[{}]", place, elements.size())));
    return c10::ivalue::Tuple::createNamed(std::move(elements), type->expect<c10::TupleType>());
  }

  // From a dict, or from a tuple of pairs.
  IValue fitDict(const IValue& value, const TypePtr& type, const std::string& place) {
    c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    const auto add = [&](const IValue& key, const IValue& item) {
      dict.insert(fit(key, dict.keyType(), "a key of " + place),
                  fit(item, dict.valueType(), c10::str(place, "[", key, "]")));
    };
    if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) add(entry.key(), entry.value());
      return dict;
    }
    for (const IValue& entry : value.toTupleRef().elements()) {
      const auto pair = itemsOf(entry);
      if (!pair || pair->size() != 2)
        throw Error(fmt::format("{} should be {}, but is a tuple", place, type->repr_str()));
      add(pair->front(), pair->back());
    }
    return dict;
  }

  IValue fitObject(const IValue& value, const TypePtr& wanted, const std::string& place) {
    if (torch::isCustomClass(value)) return value;
    const auto type = wanted->expect<c10::ClassType>();
    const auto object =
        c10::ivalue::Object::create({type->compilation_unit(), type}, type->numAttributes());
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      if (!value.toObjectRef().type()->hasAttribute(name))
        throw Error(fmt::format("{} has no attribute {}", place, name));
      object->setSlot(slot, fit(value.toObjectRef().getAttr(name), type->getAttribute(slot),
                                fmt::format("{}.{}", place, name)));
    }
    return object;
  }

  std::optional<c10::Device> copyTo_;
  TensorCopier tensors_;
};

// A dict names the arguments, unless it can be the first.
bool namesArguments(const IValue& saved, c10::ArrayRef<c10::Argument> parameters) {
  if (!saved.isGenericDict() || parameters.empty()) return false;
  const TypePtr& first = parameters[0].type();
  if (first->kind() != Kind::DictType) return true;
  const auto dict = saved.toGenericDict();
  const auto named = dict.find(parameters[0].name());
  return named != dict.end() && named->value().isGenericDict() &&
         first->containedType(1)->kind() != Kind::DictType;
}

Request argumentsOf(const IValue& saved, const jit::Module& module) {
  if (saved.isTuple()) return saved.toTupleRef().elements().vec();
  const auto parameters = parametersOf(module);
  if (!namesArguments(saved, parameters)) return {saved};
  const auto named = saved.toGenericDict();
  for (const auto& entry : named) {
    const auto isIt = [&](const c10::Argument& each) { return entry.key() == each.name(); };
    if (std::ranges::none_of(parameters, isIt))
      throw Error(fmt::format("forward has no argument '{}'", c10::str(entry.key())));
  }
  Request request;
  for (const c10::Argument& parameter : parameters) {
    const auto found = named.find(parameter.name());
    if (found == named.end() && !parameter.default_value())
      throw Error(fmt::format("it lacks the argument '{}'", parameter.name()));
    request.push_back(found != named.end() ? found->value()
                                           : parameter.default_value().value_or(IValue()));
  }
  return request;
}

}  // namespace

Request fitRequest(const Request& request, const jit::Module& module,
                   std::optional<c10::Device> copyTo) {
  const auto parameters = parametersOf(module);
  Fitter fitter(copyTo);
  Request fitted;
  for (const c10::Argument& parameter : parameters) {
    const bool given = fitted.size() < request.size();
    if (!given && !parameter.default_value()) break;
    fitted.push_back(
        fitter.fit(given ? request[fitted.size()] : parameter.default_value().value_or(IValue()),
                   parameter.type(), parameter.name()));
  }
  if (fitted.size() != parameters.size() || request.size() > parameters.size())
    throw Error(fmt::format("it has {} arguments", request.size()));
  return fitted;
}

std::vector<Request> toRequests(const IValue& saved, const jit::Module& module) {
  const auto parameters = parametersOf(module);
  const bool isListArgument = saved.isList() && !saved.toListRef().empty() &&
                              saved.toListRef()[0].isTensor() && !parameters.empty() &&
                              parameters[0].type()->kind() == Kind::ListType;
  std::vector<Request> requests;
  for (const IValue& each :
       saved.isList() && !isListArgument ? saved.toListRef() : c10::ArrayRef(saved)) {
    try {
      requests.push_back(fitRequest(argumentsOf(each, module), module));
    } catch (const Error& error) {
      throw Error(fmt::format("request {} does not fit {}: {}. Give a list of argument tuples.",
                              requests.size(), signatureOf(module), error.what()));
    }
  }
  return requests;
}

std::vector<Request> loadRequests(const std::filesystem::path& path, const jit::Module& module) {
  try {
    std::vector<Request> requests = toRequests(loadSavedValue(path), module);
    if (requests.empty()) throw Error("holds no requests. Save at least one.");
    return requests;
  } catch (const Error& refusal) {
    throw Error(fmt::format("{}: {}", path.string(), refusal.what()));
  }
}

}  // namespace recfuse
