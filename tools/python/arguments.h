// What the Python package passes to the native ops.
#pragma once

#include "runtime/model_file.h"
#include "runtime/requests.h"
#include "tools/inspect/json.h"

namespace recfuse {

using c10::IValue;
using torch::jit::Module;

// A path, or a module that is used as it is.
inline Module moduleOf(const IValue& model, c10::Device device = c10::kCPU) {
  return model.isString() ? loadModel(model.toStringRef(), device).module : model.toModule();
}

// Undoes native_value() of _arguments.py, which sends a dict as a mark and its pairs.
inline IValue withDicts(const IValue& value) {
  if (!value.isTuple()) return value;
  const std::vector<IValue> items = c10::fmap(value.toTupleRef().elements().vec(), withDicts);
  if (items.empty() || !items[0].isString() || items[0].toStringRef() != "recfuse: by key")
    return c10::ivalue::Tuple::create(items);
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const IValue& pair : c10::ArrayRef(items).slice(1))
    dict.insert(pair.toTupleRef().elements().at(0), pair.toTupleRef().elements().at(1));
  return dict;
}

// A path, or a tuple of requests.
inline std::vector<Request> requestsOf(const IValue& given, const Module& module) {
  if (given.isString()) return loadRequests(given.toStringRef(), module);
  if (given.toTupleRef().elements().empty()) return {};
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& request : given.toTupleRef().elements()) list.push_back(withDicts(request));
  return toRequests(list, module);
}

inline Precision precisionOf(const Json& options) {
  return parsePrecision(options.at("precision").get<std::string>());
}

inline std::optional<double> toleranceIn(const Json& options) {
  const Json& given = options.at("tolerance");
  return given.is_null() ? std::nullopt : std::optional(given.get<double>());
}

inline c10::Device deviceOf(const Json& options) {
  return {options.at("device").get<std::string>()};
}

}  // namespace recfuse
