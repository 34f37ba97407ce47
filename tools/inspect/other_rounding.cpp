#include "tools/inspect/other_rounding.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "passes/rules/rule.h"
#include "tools/inspect/noise.h"

namespace recfuse {
namespace {

using CallKind = Behaviour::Kind;

// A larger table is not copied to look up a few of its rows.
constexpr int64_t kMaxTableElements = int64_t{1} << 24;
// So few sums may all be exact by luck.
constexpr int64_t kFewResults = 32;
constexpr uint64_t kTriesAgainstLuck = 8;
// Fewer float32 results than one in so many are whole by chance.
constexpr int64_t kOneInChance = 100'000;

bool holdsFloats(const IValue& value) { return value.isTensor() && isPlainFloat(value.toTensor()); }

bool holdsIds(const at::Tensor& tensor) {
  return tensor.defined() && c10::isIntegralType(tensor.scalar_type(), false);
}

bool isWritten(const c10::Argument& each) {
  return each.alias_info() != nullptr && each.alias_info()->isWrite();
}

// Also those in lists.
std::vector<at::Tensor> tensorsAmong(c10::ArrayRef<IValue> values) {
  std::vector<at::Tensor> found;
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      std::ranges::move(tensorsAmong(value.toListRef()), std::back_inserter(found));
  }
  return found;
}

template <class Change>
jit::Stack withFloats(jit::Stack values, const Change& change) {
  const auto changed = [&](const at::Tensor& each) {
    return isPlainFloat(each) ? change(each) : each;
  };
  for (IValue& value : values) {
    if (value.isTensor()) value = changed(value.toTensor());
    if (value.isTensorList()) value = c10::fmap(value.toTensorVector(), changed);
  }
  return values;
}

// The elements that are not as in float64. Of a float64 itself, those that take over half its bits.
at::Tensor roundedIn(const at::Tensor& result, const at::Tensor& wide) {
  const at::Tensor other = result.scalar_type() == at::kDouble ? result.to(at::kFloat) : wide;
  return result.ne(other).logical_and_(result.eq(result));
}

// More of them than chance would give. Zeros do not count, since noise leaves them alone.
bool holdsExactWholes(const at::Tensor& result, const at::Tensor& wide) {
  const at::Tensor wholes = result.eq(result.round()).logical_and_(result.ne(0));
  const at::Tensor rounded = roundedIn(result.masked_select(wholes), wide.masked_select(wholes));
  return rounded.logical_not().sum().item<int64_t>() * kOneInChance > result.numel();
}

// One call of an op that may make floats.
class FloatCall {
 public:
  FloatCall(const c10::OperatorHandle& op, jit::Stack& stack)
      : op_(op), stack_(stack), arguments_(stack), operands_(tensorsAmong(stack)) {}

  Behaviour runPrecisely() {
    const CallKind kind = kindBySchema();
    if (kind == CallKind::Exact || kind == CallKind::Opaque) {
      op_.callBoxed(stack_);
      return {kind};
    }
    jit::Stack wide = widened(arguments_);
    if (!runUnlessRandom() || std::ranges::none_of(stack_, holdsFloats) || returnsOperand())
      return {};
    if (!tryCall(wide)) return {CallKind::Opaque};
    if (!differ(stack_, wide))
      return kind == CallKind::Mixing && wasLucky() ? mixing() : Behaviour();
    bool isPartlyExact = false;
    changeResults([&](const at::Tensor& result, size_t i) {
      const at::Tensor& precise = wide[i].toTensor();
      isPartlyExact |= kind == CallKind::Pointwise && holdsExactWholes(result, precise);
      return at::empty_like(result).copy_(precise);
    });
    return kind == CallKind::Mixing ? mixing()
                                    : Behaviour{isPartlyExact ? CallKind::PartlyExact : kind};
  }

  void runNoisily(const Behaviour& behaviour, uint64_t seed) {
    if (behaviour.kind == CallKind::Mixing) return runMixing(behaviour, seed);
    if (behaviour.kind != CallKind::Opaque)
      return runPointwise(behaviour.kind == CallKind::PartlyExact, seed);
    op_.callBoxed(stack_);
    if (returnsOperand()) return;
    // Whole numbers may be ids or counts. The terms that cancel in a sum of a table's rows are out
    // of sight, and about as large as the usual element beside it.
    changeResults([&](const at::Tensor& result, size_t) {
      const bool hasRows = result.dim() > 1 && result.numel() > 0;
      const at::Tensor usual =
          hasRows ? std::get<0>(result.abs().nanmedian(-1, true)).expand_as(result) : at::Tensor();
      return withNoise(result, {.seed = seed, .where = result.ne(result.round()), .scale = usual});
    });
  }

 private:
  bool writesFirst() const { return !arguments_.empty() && isWritten(op_.schema().arguments()[0]); }

  CallKind kindBySchema() const {
    const c10::FunctionSchema& schema = op_.schema();
    const auto isTensorResult = [](const c10::Argument& each) {
      return each.type()->kind() == c10::TypeKind::TensorType;
    };
    const auto isView = [](const c10::Argument& each) {
      return each.alias_info() != nullptr && !each.alias_info()->isWrite();
    };
    if (std::ranges::none_of(schema.returns(), isTensorResult) ||
        std::ranges::any_of(schema.returns(), isView) || op_.hasTag(at::Tag::inplace_view) ||
        hasTrait(op_, kMeasures | kReshapes | kReadsLayout) ||
        std::ranges::any_of(arguments_, &IValue::isGenerator))
      return CallKind::Exact;
    if (!schema.name().starts_with("aten::"))
      return schema.is_mutable() ? CallKind::Exact : CallKind::Opaque;
    if (std::ranges::none_of(operands_, &at::Tensor::is_floating_point)) return CallKind::Exact;
    const auto isOdd = [](const at::Tensor& each) {
      return each.is_floating_point() && !isPlainFloat(each);
    };
    const auto isLarge = [](const at::Tensor& each) { return each.numel() > kMaxTableElements; };
    if (std::ranges::any_of(operands_, isOdd) ||
        std::ranges::any_of(c10::ArrayRef(schema.arguments()).slice(1), isWritten))
      return CallKind::Opaque;
    if (op_.hasTag(at::Tag::pointwise)) return CallKind::Pointwise;
    if (std::ranges::any_of(operands_, holdsIds) && std::ranges::any_of(operands_, isLarge))
      return writesFirst() ? CallKind::Exact : CallKind::Opaque;
    return CallKind::Mixing;
  }

  // Always copies, so that a write goes elsewhere.
  jit::Stack widened(const jit::Stack& arguments) const {
    jit::Stack wide = withFloats(arguments, [](const at::Tensor& each) {
      return each.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    });
    if (writesFirst() && wide[0].isTensor() && !holdsFloats(wide[0]))
      wide[0] = wide[0].toTensor().clone();
    const auto dtype = op_.schema().argumentIndexWithName("dtype");
    if (dtype && wide[*dtype].isInt() && c10::isFloatingType(wide[*dtype].toScalarType()))
      wide[*dtype] = at::kDouble;
    return wide;
  }

  // Runs the call, and returns whether it drew no random number. Dropout draws none in eval mode.
  bool runUnlessRandom() {
    const auto state = [&] {
      return op_.hasTag(at::Tag::nondeterministic_seeded)
                 ? at::globalContext().defaultGenerator(operands_[0].device()).get_state()
                 : at::Tensor();
    };
    const at::Tensor before = state();
    op_.callBoxed(stack_);
    return !before.defined() || before.equal(state());
  }

  // Whether it ran, and gave results like those that the model got.
  bool tryCall(jit::Stack& other) const {
    try {
      op_.callBoxed(other);
    } catch (const c10::Error&) {
      return false;
    }
    return std::ranges::equal(stack_, other, [](const IValue& own, const IValue& each) {
      return !holdsFloats(own) ||
             (holdsFloats(each) && own.toTensor().sizes() == each.toTensor().sizes());
    });
  }

  static bool differ(const jit::Stack& results, const jit::Stack& wide) {
    return !std::ranges::equal(results, wide, [](const IValue& own, const IValue& each) {
      return !holdsFloats(own) || !roundedIn(own.toTensor(), each.toTensor()).any().item<bool>();
    });
  }

  bool wasLucky() const {
    const at::Tensor result = firstFloats();
    if (result.numel() > kFewResults || writesFirst() || std::ranges::any_of(operands_, holdsIds) ||
        result.equal(result.round()))
      return false;
    for (uint64_t seed = 0; seed < kTriesAgainstLuck; ++seed) {
      jit::Stack moved =
          withFloats(arguments_, [&](const at::Tensor& each) { return withNoise(each, {seed}); });
      jit::Stack wide = widened(moved);
      if (tryCall(moved) && tryCall(wide) && differ(moved, wide)) return true;
    }
    return false;
  }

  at::Tensor firstFloats() const { return std::ranges::find_if(stack_, holdsFloats)->toTensor(); }

  // The sizes tell how long a sum can be.
  Behaviour mixing() const {
    const at::Tensor result = firstFloats();
    const bool looksUp = std::ranges::any_of(operands_, holdsIds);
    int64_t terms = 1;
    for (const at::Tensor& operand : operands_) {
      // The ids of a row; or else an axis that the result lacks.
      if (looksUp && holdsIds(operand) && result.dim() > 0)
        terms = std::max(terms, operand.numel() / std::max<int64_t>(result.size(0), 1));
      if (looksUp) continue;
      std::vector<int64_t> lost = operand.sizes().vec();
      for (const int64_t size : result.sizes()) {
        if (const auto kept = std::ranges::find(lost, size); kept != lost.end()) lost.erase(kept);
      }
      if (!lost.empty()) terms = std::max(terms, std::ranges::max(lost));
    }
    // As softmax does, it may sum along an axis and keep it.
    const IValue dim = argument(op_, arguments_, "dim");
    const bool keepsAxis =
        terms == 1 && !looksUp && result.dim() > 0 && result.dim() == operands_[0].dim();
    return {CallKind::Mixing, terms,
            keepsAxis ? result.size(dim.isInt() ? dim.toInt() : -1) : terms};
  }

  // Without a write to it. Its schema need not say so.
  bool returnsOperand() const {
    return !writesFirst() && std::ranges::any_of(stack_, [&](const IValue& result) {
      return holdsFloats(result) && std::ranges::any_of(operands_, [&](const at::Tensor& each) {
               return each.has_storage() && each.is_alias_of(result.toTensor());
             });
    });
  }

  template <class Change>
  void changeResults(const Change& change) {
    for (size_t i = 0; i < stack_.size(); ++i) {
      if (!holdsFloats(stack_[i])) continue;
      const at::Tensor changed = change(stack_[i].toTensor(), i);
      stack_[i] = i == 0 && writesFirst() ? arguments_[0].toTensor().copy_(changed) : changed;
    }
  }

  // With `sparesExact`, only the elements that were rounded move, at the cost of a second call.
  void runPointwise(bool sparesExact, uint64_t seed) {
    jit::Stack wide = sparesExact ? widened(arguments_) : jit::Stack();
    const IValue alpha = argument(op_, arguments_, "alpha");
    const bool cancels =
        hasTrait(op_, kCancels) || (alpha.isScalar() && !alpha.toScalar().equal(1));
    const at::Tensor scale = cancels ? operands_[0].clone() : at::Tensor();
    op_.callBoxed(stack_);
    if (sparesExact && !tryCall(wide)) return;
    changeResults([&](const at::Tensor& result, size_t i) {
      const at::Tensor where = sparesExact ? roundedIn(result, wide[i].toTensor()) : at::Tensor();
      return withNoise(result, {.seed = seed, .where = where, .scale = scale});
    });
  }

  // The noise in the operands shows how terms cancel, and that in the result how they pile up.
  void runMixing(const Behaviour& behaviour, uint64_t seed) {
    stack_ = withFloats(arguments_, [&](const at::Tensor& each) {
      return withNoise(each, {seed, behaviour.givenTerms});
    });
    op_.callBoxed(stack_);
    changeResults([&](const at::Tensor& result, size_t) {
      return withNoise(result, {~seed, behaviour.ownTerms});
    });
  }

  const c10::OperatorHandle& op_;
  jit::Stack& stack_;
  const jit::Stack arguments_;
  const std::vector<at::Tensor> operands_;
};

}  // namespace

OpHandler OtherRounding::precise() {
  calls_.clear();
  return [this](const c10::OperatorHandle& op, jit::Stack& stack) {
    calls_.emplace_back(op, FloatCall(op, stack).runPrecisely());
  };
}

OpHandler OtherRounding::noisy(uint64_t seed) const {
  return [this, seed, next = size_t{0}](const c10::OperatorHandle& op, jit::Stack& stack) mutable {
    // Noise that takes another branch has shown that already, and need not go on.
    const bool isKnown = next < calls_.size() && calls_[next].first == op;
    const Behaviour known = isKnown ? calls_[next].second : Behaviour();
    next = isKnown ? next + 1 : calls_.size();
    if (known.kind == CallKind::Exact) return op.callBoxed(stack);
    FloatCall(op, stack).runNoisily(known, (seed << 32U) + next);
  };
}

}  // namespace recfuse
