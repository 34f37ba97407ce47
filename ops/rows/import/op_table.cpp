#include "ops/rows/import/op_table.h"

#include <map>
#include <numeric>
#include <ranges>

namespace recfuse::rows {
namespace {

std::map<std::string, OpRow, std::less<>>& opTable() {
  static std::map<std::string, OpRow, std::less<>> table;
  return table;
}

int64_t wrapDimension(const c10::IValue& given, int64_t rank) {
  require(given.isInt() && given.toInt() >= -rank && given.toInt() < rank,
          "its tensor has no such dimension");
  return (given.toInt() + rank) % rank;
}

}  // namespace

OpRows::OpRows(std::initializer_list<std::pair<std::vector<std::string>, OpRow>> rows) {
  for (const auto& [ops, row] : rows) {
    for (const std::string& op : ops)
      opTable().emplace(op.find("::") == std::string::npos ? "aten::" + op : op, row);
  }
}

const OpRow* findOpRow(std::string_view op) {
  const bool inPlace = op.ends_with('_') && !op.ends_with("__");
  const auto found = opTable().find(op.substr(0, op.size() - (inPlace ? 1 : 0)));
  if (found == opTable().end()) return nullptr;
  return inPlace && found->second.has(kPrepares) ? nullptr : &found->second;
}

std::vector<std::string> opsInTable() {
  return c10::fmap(opTable(), [](const auto& row) { return row.first; });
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

bool isInteger(const c10::IValue& twin) {
  return twin.isInt() || (twin.isTensor() && twin.toTensor().dim() == 0 &&
                          twin.toTensor().scalar_type() == c10::kLong);
}

const Tracked& Call::operator[](size_t i) const {
  require(i < arguments.size(), "its overload has too few arguments");
  return arguments[i];
}

const Tracked* Call::given(std::string_view name) const {
  const auto index = op.schema().argumentIndexWithName(name);
  return index && !arguments[*index].twin.isNone() ? &arguments[*index] : nullptr;
}

c10::IValue Call::constant(std::string_view name) const {
  const Tracked* value = given(name);
  if (value != nullptr && !to.settle(*value))
    throw Declined(fmt::format("its {} depends on the request", name));
  return value != nullptr ? value->twin : c10::IValue();
}

double Call::setting(std::string_view name, double otherwise) const {
  const c10::IValue value = constant(name);
  if (value.isNone()) return otherwise;
  if (!value.isScalar() || value.isComplexDouble())
    throw Declined(fmt::format("its {} is no number", name));
  return value.toScalar().toDouble();
}

int64_t Call::dimension(std::string_view name, int64_t rank) const {
  return wrapDimension(constant(name), rank);
}

std::vector<int64_t> Call::dimensions(std::string_view name, int64_t rank) const {
  const c10::IValue value = constant(name);
  if (!value.isNone() && !value.isList()) return {wrapDimension(value, rank)};
  if (value.isList() && !value.toListRef().empty())
    return c10::fmap(value.toListRef(),
                     [&](const c10::IValue& each) { return wrapDimension(each, rank); });
  std::vector<int64_t> all(rank);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

const std::vector<Tracked>& Call::items(size_t i) const {
  const auto* list = (*this)[i].as<std::vector<Tracked>>();
  require(list != nullptr, "an argument is no list");
  return *list;
}

Extent Call::integer(const Tracked& value) const {
  if (const auto* extent = value.as<Extent>()) return to.sizes.resolve(*extent);
  require(isInteger(value.twin) && to.settle(value), "a size depends on the request");
  return {{value.twin.isInt() ? value.twin.toInt() : value.tensor().item<int64_t>()}};
}

Extent Call::size(const Tracked& value) const {
  Extent size = integer(value);
  for (Axis& axis : size) axis = to.sizes.asSize(axis);
  const bool isPlain =
      std::ranges::all_of(size, [&](const Axis& axis) { return to.sizes.valueOf(axis) >= 0; });
  return isPlain ? to.sizes.resolve(size) : Extent{to.sizes.asSize(to.sizes.product(size))};
}

std::vector<Extent> Call::sizes(size_t i) const {
  return c10::fmap(items(i), [&](const Tracked& each) { return size(each); });
}

const at::Tensor& Call::result() const {
  require(!twins.empty() && twins[0].isTensor(), "it computes with no tensor");
  return twins[0].toTensor();
}

View Call::floats(const Tracked& value) const {
  if (!isKernelFloat(dtype())) throw computesIn(dtype());
  if (dtype() != c10::kFloat) to.rounds();
  return to.operand(value, c10::kFloat);
}

}  // namespace recfuse::rows
