// A Python extension that calls a method at a fraction of torch's cost. torch's own call takes
// 5 us, and the GIL twice more for each tensor of a request that dies while the GIL is released.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "tools/python/weight_probe.h"

namespace recfuse {
namespace {

using c10::IValue;
using Kind = c10::TypeKind;

// A value that is wrong or rare. It is left to torch, which also knows how to word the error.
struct Unusual : std::exception {};

void require(bool isUsual) {
  if (!isUsual) throw Unusual();
}

// Converts Python values to one type. Only the holder of the GIL may use it.
class Reader {
 public:
  explicit Reader(c10::TypePtr type) : type_(std::move(type)) {
    for (const c10::TypePtr& part : type_->containedTypes()) {
      if (const auto* owner = type_->castRaw<c10::ClassType>())
        names_.push_back(py::reinterpret_steal<py::str>(
            PyUnicode_InternFromString(owner->getAttributeName(parts_.size()).c_str())));
      parts_.emplace_back(part);
    }
  }

  // `position` is its place in the list or dict that holds it.
  IValue read(py::handle value, size_t position = 0) {
    PyObject* raw = value.ptr();
    switch (type_->kind()) {
      case Kind::TensorType: require(THPVariable_CheckExact(raw)); return THPVariable_Unpack(raw);
      case Kind::IntType: require(PyLong_CheckExact(raw)); return value.cast<int64_t>();
      case Kind::StringType: require(PyUnicode_CheckExact(raw)); return readString(value, position);
      case Kind::OptionalType: return value.is_none() ? IValue() : parts_[0].read(value, position);
      case Kind::ListType:
        require(PyList_CheckExact(raw));
        return readList(py::reinterpret_borrow<py::list>(value));
      case Kind::DictType:
        require(PyDict_CheckExact(raw));
        return readDict(py::reinterpret_borrow<py::dict>(value));
      case Kind::ClassType: return readObject(py::reinterpret_borrow<py::object>(value));
      default: return torch::jit::toIValue(value, type_);
    }
  }

 private:
  // Most requests hold the very strings of the one before.
  IValue readString(py::handle value, size_t position) {
    if (position >= strings_.size()) strings_.resize(position + 1);
    auto& [last, converted] = strings_[position];
    if (!last.is(value)) {
      converted = value.cast<std::string>();
      last = py::reinterpret_borrow<py::object>(value);
    }
    return converted;
  }

  IValue readList(const py::list& items) {
    c10::impl::GenericList list(parts_[0].type_);
    list.reserve(items.size());
    for (size_t i = 0; i < items.size(); ++i) list.push_back(parts_[0].read(items[i], i));
    return list;
  }

  IValue readDict(const py::dict& items) {
    c10::impl::GenericDict dict(parts_[0].type_, parts_[1].type_);
    dict.reserve(items.size());
    size_t i = 0;
    for (const auto& [key, item] : items) {
      IValue name = parts_[0].read(key, i);
      dict.insert(std::move(name), parts_[1].read(item, i++));
    }
    return dict;
  }

  // By the names of its attributes, since a loaded model's classes are not those of Python.
  IValue readObject(const py::object& value) {
    const auto type = type_->expect<c10::ClassType>();
    require(!type->is_module() && type->compilation_unit() != nullptr && !names_.empty());
    auto object = c10::ivalue::Object::create(c10::StrongTypePtr(type->compilation_unit(), type),
                                              parts_.size());
    for (size_t i = 0; i < parts_.size(); ++i)
      object->setSlot(i, parts_[i].read(py::getattr(value, names_[i])));
    return object;
  }

  c10::TypePtr type_;
  std::vector<Reader> parts_;
  std::vector<py::str> names_;
  std::vector<std::pair<py::object, IValue>> strings_;
};

class QuickCall {
 public:
  // `general` takes the calls that are unusual.
  QuickCall(torch::jit::Method method, py::object general)
      : method_(std::move(method)), self_(method_.owner()._ivalue()), general_(std::move(general)) {
    for (const c10::Argument& each :
         c10::ArrayRef(method_.function().getSchema().arguments()).slice(1))
      parameters_.push_back({Reader(each.type()), each.name(), each.default_value()});
  }

  py::object call(const py::tuple& arguments, const py::dict& named) {
    HANDLE_TH_ERRORS
    const std::optional<torch::jit::Stack> request = read(arguments, named);
    if (!request) return general_(*arguments, **named);
    // On a copy, so that the request dies under the GIL.
    torch::jit::Stack stack = *request;
    {
      const py::gil_scoped_release released;
      method_.function().run(stack);
    }
    return torch::jit::toPyObject(std::move(stack.front()));
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  struct Parameter {
    Reader reader;
    py::str name;
    std::optional<IValue> byDefault;
  };

  std::optional<torch::jit::Stack> read(const py::tuple& arguments, const py::dict& named) try {
    torch::jit::Stack stack;
    stack.reserve(parameters_.size() + 1);
    stack.push_back(self_);
    size_t used = 0;
    for (auto& [reader, name, byDefault] : parameters_) {
      const size_t i = stack.size() - 1;
      PyObject* given = i < arguments.size() ? PyTuple_GET_ITEM(arguments.ptr(), i)
                                             : PyDict_GetItem(named.ptr(), name.ptr());
      used += given != nullptr ? 1 : 0;
      stack.push_back(given != nullptr ? reader.read(given) : byDefault.value());
    }
    require(used == arguments.size() + named.size());
    return stack;
  } catch (const std::exception&) {
    return std::nullopt;
  }

  torch::jit::Method method_;
  IValue self_;
  py::object general_;
  std::vector<Parameter> parameters_;
};

}  // namespace
}  // namespace recfuse

PYBIND11_MODULE(recfuse_quick_call, module) {
  using recfuse::QuickCall;
  // A plain function is quicker to enter than a method.
  module.def("bind", [](torch::jit::Method method, py::object general) {
    return py::cpp_function(
        [call = std::make_shared<QuickCall>(std::move(method), std::move(general))](
            const py::tuple& arguments, const py::dict& named) {
          return call->call(arguments, named);
        });
  });
  module.def("probe", [](std::vector<at::Tensor> weights) {
    return py::cpp_function([probe = std::make_shared<recfuse::WeightProbe>(std::move(weights))] {
      return probe->hasChanged();
    });
  });
}
