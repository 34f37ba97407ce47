#include "ops/lowering/op_table.h"

#include <ATen/WrapDimUtils.h>

#include <numeric>

namespace recfuse::rows {
namespace {

std::map<std::string, OpLowering, std::less<>>& loweringTable() {
  static std::map<std::string, OpLowering, std::less<>> table;
  return table;
}

}  // namespace

OpLowerings::OpLowerings(
    std::initializer_list<std::pair<std::vector<std::string>, OpLowering>> rows) {
  for (const auto& [ops, lowering] : rows) {
    for (const std::string& op : ops)
      loweringTable().emplace(op.find("::") == std::string::npos ? "aten::" + op : op, lowering);
  }
}

const OpLowering* findLowering(std::string_view op) {
  const bool inPlace = op.ends_with('_') && !op.ends_with("__");
  const auto found = loweringTable().find(op.substr(0, op.size() - (inPlace ? 1 : 0)));
  if (found == loweringTable().end()) return nullptr;
  return !inPlace || found->second.role == OpLowering::Role::Computes ? &found->second : nullptr;
}

const torch::jit::Operator& operatorOf(const OpCall& call) {
  const auto op = torch::jit::findOperatorFor({call.op, call.overload});
  TORCH_CHECK(op && op->hasOperation() && op->schema().arguments().size() == call.operands.size() &&
                  std::ranges::none_of(op->schema().arguments(), &c10::Argument::is_out),
              "recfuse::row_program: no library that is loaded has ", call.op, ".", call.overload);
  return *op;
}

std::vector<c10::IValue> invoke(const torch::jit::Operator& op, torch::jit::Stack stack,
                                size_t results) {
  op.schema().checkAndNormalizeInputs<c10::Type>(stack);
  if (op.schema().is_mutable()) stack[0] = stack[0].toTensor().clone();
  op.getOperation()(stack);
  if (stack.size() == 1 && stack[0].isList()) stack = stack[0].toListRef().vec();
  TORCH_CHECK(stack.size() == results, "Expected ", results, " elements in a list but found ",
              stack.size());
  return stack;
}

const Tracked* Call::given(std::string_view name) const {
  const auto index = op.schema().argumentIndexWithName(name);
  return index && !arguments[*index].twin.isNone() ? &arguments[*index] : nullptr;
}

c10::IValue Call::constant(std::string_view name) const {
  const Tracked* value = given(name);
  if (value != nullptr && !value->isKnown())
    throw Declined(fmt::format("its {} depends on the request", name));
  return value != nullptr ? value->twin : c10::IValue();
}

int64_t Call::dimension(std::string_view name, int64_t rank) const {
  return at::maybe_wrap_dim(constant(name).toInt(), rank, false);
}

std::vector<int64_t> Call::dimensions(std::string_view name, int64_t rank) const {
  const c10::IValue value = constant(name);
  std::vector<int64_t> all = value.isNone()  ? std::vector<int64_t>()
                             : value.isInt() ? std::vector{value.toInt()}
                                             : value.toIntVector();
  if (all.empty()) {
    all.resize(rank);
    std::iota(all.begin(), all.end(), 0);
  }
  at::maybe_wrap_dims(all, rank, false);
  return all;
}

const std::vector<Tracked>& Call::items(size_t i) const {
  const auto* list = (*this)[i].as<std::vector<Tracked>>();
  require(list != nullptr, "an argument is no list");
  return *list;
}

std::vector<Extent> Call::sizes(size_t i) const {
  return c10::fmap(items(i), [&](const Tracked& size) { return draft.current(extentOf(size)); });
}

Rows Call::floats(const Tracked& value) const {
  if (dtype() != c10::kFloat)
    throw Declined(fmt::format("it computes in {}", c10::toString(dtype())));
  return lowering.operand(value, c10::kFloat);
}

Extent extentOf(const Tracked& size) {
  if (const auto* extent = size.as<Extent>()) return *extent;
  const bool isBoxed =
      size.twin.isTensor() && size.twin.toTensor().dim() == 0 && size.dtype() == c10::kLong;
  require(size.isKnown() && (size.twin.isInt() || isBoxed), "a size depends on the request");
  return {isBoxed ? size.twin.toTensor().item<int64_t>() : size.twin.toInt()};
}

int64_t twinSize(const Draft& draft, Extent size) {
  return size.fixed * (size.batch ? kTwinBatch : 1) *
         (size.axis != kNoAxis ? draft.sizeOfAxis(size.axis) : 1);
}

}  // namespace recfuse::rows
