#include "runtime/compare/pairing.h"

#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>

namespace recfuse {
namespace {

using c10::IValue;

class PairWalk {
 public:
  PairWalk(size_t request, Pairing& pairing) : request_(request), pairing_(pairing) {}

  void compareOutcomes(const Outcome& first, const Outcome& second) {
    const std::string name = fmt::format("request {}:", request_);
    if (first.error && second.error) {
      pairing_.errors.push_back(*first.error);
    } else if (first.error || second.error) {
      differ(name, "only the {} model raises: {}", first.error ? "first" : "second",
             first.error.value_or(second.error.value_or("")));
    } else {
      compare(first.result, second.result, name + " the result");
    }
    compareItems(first.arguments, second.arguments, name + " afterwards, argument");
  }

 private:
  void compare(const IValue& a, const IValue& b, const std::string& place) {
    if (a.tagKind() != b.tagKind()) return differ(place, "is {} and {}", a.tagKind(), b.tagKind());
    if (a.isTensor()) return compareTensors(a.toTensor(), b.toTensor(), place);
    if (a.isDouble() || a.isInt() || a.isBool())
      return pairing_.pairs.push_back({request_, place, a, b});
    if (a.isList()) return compareItems(a.toListRef(), b.toListRef(), place);
    if (a.isTuple())
      return compareItems(a.toTupleRef().elements().asArrayRef(),
                          b.toTupleRef().elements().asArrayRef(), place);
    if (a.isObject()) return compareItems(a.toObjectRef().slots(), b.toObjectRef().slots(), place);
    if (a.isGenericDict()) return compareDicts(a.toGenericDict(), b.toGenericDict(), place);
    if (!a.isCapsule()) compareText(a, b, place);
  }

  // By which NaN equals NaN, and enums of two modules can be equal.
  void compareText(const IValue& a, const IValue& b, const std::string& place) {
    if (c10::str(a) != c10::str(b)) differ(place, "is {} and {}", c10::str(a), c10::str(b));
  }

  void compareItems(c10::ArrayRef<IValue> a, c10::ArrayRef<IValue> b, const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} items", a.size(), b.size());
    for (size_t i = 0; i < a.size(); ++i) compare(a[i], b[i], fmt::format("{}[{}]", place, i));
  }

  void compareDicts(const c10::impl::GenericDict& a, const c10::impl::GenericDict& b,
                    const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} keys", a.size(), b.size());
    for (auto x = a.begin(), y = b.begin(); x != a.end(); ++x, ++y) {
      compareText(x->key(), y->key(), "a key of " + place);
      compare(x->value(), y->value(), c10::str(place, "[", x->key(), "]"));
    }
  }

  void compareTensors(const at::Tensor& a, const at::Tensor& b, const std::string& place) {
    if (!a.defined() || !b.defined())
      return a.defined() == b.defined() ? void() : differ(place, "is undefined in one");
    if (a.dtype() != b.dtype())
      return differ(place, "has dtypes {} and {}", c10::str(a.dtype()), c10::str(b.dtype()));
    if (a.sizes() != b.sizes())
      return differ(place, "has shapes {} and {}", a.sizes().vec(), b.sizes().vec());
    if (a.device() != b.device())
      return differ(place, "is on {} and {}", a.device().str(), b.device().str());
    pairing_.pairs.push_back({request_, place, a, b});
  }

  template <class... Args>
  void differ(const std::string& place, fmt::format_string<Args...> text, Args&&... args) {
    pairing_.differences.push_back(place + " " + fmt::format(text, std::forward<Args>(args)...));
  }

  size_t request_;
  Pairing& pairing_;
};

}  // namespace

Pairing pairUp(const std::vector<Outcome>& firsts, const std::vector<Outcome>& seconds) {
  Pairing pairing;
  for (size_t i = 0; i < std::min(firsts.size(), seconds.size()); ++i)
    PairWalk(i, pairing).compareOutcomes(firsts[i], seconds[i]);
  return pairing;
}

at::Tensor elementsOf(const IValue& value) {
  if (!value.isTensor())
    return at::scalar_tensor(value.toScalar(), value.toScalar().type()).view(1);
  const at::Tensor& tensor = value.toTensor();
  return (tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense()).detach().cpu().flatten();
}

at::Tensor whereEqual(const at::Tensor& a, const at::Tensor& b) {
  return a.eq(b).logical_or_(a.ne(a).logical_and_(b.ne(b)));
}

}  // namespace recfuse
