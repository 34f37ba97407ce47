#include "tools/inspect/verify.h"

#include <ATen/ops/isclose.h>
#include <fmt/ranges.h>

#include "tools/inspect/outcomes.h"

namespace recfuse {
namespace {

using c10::IValue;

// By the place of a tensor, its largest difference.
using Differences = std::map<std::string, double>;

class Comparison {
 public:
  // `allowed` adds to the usual tolerances.
  explicit Comparison(bool exact, Differences allowed = {})
      : exact_(exact), allowed_(std::move(allowed)) {}

  void compare(const IValue& a, const IValue& b, const std::string& place) {
    if (a.tagKind() != b.tagKind()) return differ(place, "is {} and {}", a.tagKind(), b.tagKind());
    if (a.isTensor()) return compareTensors(a.toTensor(), b.toTensor(), place);
    if (a.isList()) return compareItems(a.toListRef(), b.toListRef(), place);
    if (a.isTuple())
      return compareItems(a.toTupleRef().elements().asArrayRef(),
                          b.toTupleRef().elements().asArrayRef(), place);
    if (a.isObject()) return compareItems(a.toObjectRef().slots(), b.toObjectRef().slots(), place);
    if (a.isGenericDict()) return compareDicts(a.toGenericDict(), b.toGenericDict(), place);
    // As text, by which NaN equals NaN, and enums of two modules can be equal.
    if (!a.isCapsule() && c10::str(a) != c10::str(b))
      differ(place, "is {} and {}", c10::str(a), c10::str(b));
  }

  template <class... Args>
  void differ(const std::string& place, fmt::format_string<Args...> text, Args&&... args) {
    differences_.push_back(place + " " + fmt::format(text, std::forward<Args>(args)...));
  }

  const std::vector<std::string>& differences() const { return differences_; }
  const Differences& inFloats() const { return inFloats_; }
  double largestRounding() const { return largestRounding_; }

 private:
  void compareItems(c10::ArrayRef<IValue> a, c10::ArrayRef<IValue> b, const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} items", a.size(), b.size());
    for (size_t i = 0; i < a.size(); ++i) compare(a[i], b[i], fmt::format("{}[{}]", place, i));
  }

  void compareDicts(const c10::impl::GenericDict& a, const c10::impl::GenericDict& b,
                    const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} keys", a.size(), b.size());
    for (auto x = a.begin(), y = b.begin(); x != a.end(); ++x, ++y) {
      compare(x->key(), y->key(), "a key of " + place);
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
    const at::Tensor x = a.to_dense();
    const at::Tensor y = b.to_dense();
    const at::Tensor same = x.eq(y).logical_or(x.ne(x).logical_and(y.ne(y)));
    if (same.all().item<bool>()) return;
    const at::Tensor wrong = same.logical_not();
    const auto largest =
        x.to(at::kDouble).sub(y.to(at::kDouble)).abs().masked_select(wrong).max().item<double>();
    // The tolerances of torch.testing.
    const double relative = a.scalar_type() == at::kHalf       ? 1e-3
                            : a.scalar_type() == at::kBFloat16 ? 1.6e-2
                                                               : 1.3e-6;
    if (a.is_floating_point() && std::isfinite(largest))
      inFloats_[place] = std::max(inFloats_[place], largest);
    if (!exact_ && a.is_floating_point() &&
        at::isclose(y, x, relative, std::max(1e-5, allowed_[place]), true).all().item<bool>()) {
      largestRounding_ = std::max(largestRounding_, largest);
      return;
    }
    differ(place, "differs in {} of {} elements, by up to {:g}", wrong.sum().item<int64_t>(),
           a.numel(), largest);
  }

  bool exact_;
  Differences allowed_;
  Differences inFloats_;
  std::vector<std::string> differences_;
  double largestRounding_ = 0;
};

// Returns the errors that both raised.
std::vector<std::string> compareOutcomes(const std::vector<Outcome>& firsts,
                                         const std::vector<Outcome>& seconds,
                                         Comparison& comparison) {
  std::vector<std::string> errors;
  for (size_t i = 0; i < firsts.size(); ++i) {
    const Outcome& first = firsts[i];
    const Outcome& second = seconds.at(i);
    const std::string name = fmt::format("request {}:", i);
    if (first.error && second.error) {
      errors.push_back(*first.error);
    } else if (first.error || second.error) {
      comparison.differ(name, "only the {} model raises: {}", first.error ? "first" : "second",
                        first.error.value_or(second.error.value_or("")));
    } else {
      comparison.compare(first.result, second.result, name + " the result");
    }
    comparison.compare(c10::ivalue::Tuple::create(first.arguments),
                       c10::ivalue::Tuple::create(second.arguments),
                       name + " afterwards, argument");
  }
  return errors;
}

}  // namespace

Json compareModels(const ModelMaker& first, const ModelMaker& second,
                   const std::function<std::vector<Request>(const torch::jit::Module&)>& requests,
                   c10::Device device, bool exact) {
  const auto outcomesOf = [&](const ModelMaker& make, int64_t jitter) {
    const torch::jit::Module module = make();
    return runAll(module, requests(module), device, jitter);
  };
  const std::vector<Outcome> firsts = outcomesOf(first, 0);
  const std::vector<Outcome> seconds = outcomesOf(second, 0);
  Comparison comparison(exact);
  const std::vector<std::string> errors = compareOutcomes(firsts, seconds, comparison);
  // Large terms that cancel round by more than the tolerances allow. How much more shows when the
  // first model's own terms move by their last bit, unless its answers vary anyway.
  const auto repeatsItself = [&] {
    Comparison again(true);
    compareOutcomes(firsts, outcomesOf(first, 0), again);
    return again.differences().empty();
  };
  if (!exact && !comparison.differences().empty() && !comparison.inFloats().empty() &&
      repeatsItself()) {
    constexpr int64_t kJitters = 3;
    constexpr double kMargin = 16;
    Comparison jitters(true);
    for (int64_t jitter = 1; jitter <= kJitters; ++jitter)
      compareOutcomes(firsts, outcomesOf(first, jitter), jitters);
    Differences allowed = jitters.inFloats();
    for (auto& [place, difference] : allowed) difference *= kMargin;
    comparison = Comparison(false, allowed);
    compareOutcomes(firsts, seconds, comparison);
  }
  if (!errors.empty() && errors.size() == firsts.size()) {
    if (device.is_cpu() && errors[0].find("PlacementType::DEVICE") != std::string::npos) {
      throw NeedsGpu(
          "the model's quantized tables were placed on a GPU, so it cannot run on the CPU. Verify "
          "it with the device cuda.");
    }
    throw Error(
        fmt::format("every request raises in both models, so nothing was verified. The first: {}. "
                    "Give requests that the model accepts.",
                    errors[0]));
  }
  return {{"ok", comparison.differences().empty()},
          {"requests", firsts.size()},
          {"raised_in_both", errors.size()},
          {"largest_rounding", comparison.largestRounding()},
          {"differences", comparison.differences()}};
}

}  // namespace recfuse
