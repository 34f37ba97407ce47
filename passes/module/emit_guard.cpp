#include <algorithm>

#include "passes/ir/constant_pool.h"
#include "passes/module/guards.h"
#include "passes/rules/inference.h"

namespace recfuse {
namespace {

bool isObject(const Value* value) { return value->type()->kind() == c10::TypeKind::ClassType; }

// Checks go in stages. Each stage is inside the branch where all earlier ones passed, so that no
// node can raise.
class StockGuard {
 public:
  StockGuard(const Assumptions::Guard& guard, Block* block)
      : plan_(guard.plan),
        types_(guard.partTypes),
        graph_(*block->owningGraph()),
        block_(block),
        here_(block->return_node()),
        parts_(plan_.parts.size()) {}

  Value* emit() {
    std::vector<size_t> depths(plan_.parts.size());
    for (size_t i = 1; i < depths.size(); ++i) depths[i] = depths[plan_.parts[i].parent] + 1;
    for (size_t depth = 1; std::ranges::count(depths, depth) > 0; ++depth) {
      for (const auto step : {&StockGuard::checkExists, &StockGuard::fetch, &StockGuard::narrow}) {
        for (size_t i = 1; i < depths.size(); ++i) {
          if (depths[i] == depth) (this->*step)(i, plan_.parts[i]);
        }
        endStage();
      }
    }
    checkObjectsDiffer();
    checkDevices();
    checkConditions();
    Value* result = allOfStage();
    for (Node* stage : std::vector(stages_.rbegin(), stages_.rend())) {
      stage->blocks()[0]->registerOutput(result);
      result = stage->output();
    }
    return result;
  }

 private:
  Value* integer(const char* op, c10::ArrayRef<Value*> inputs) {
    return here_.op(op, inputs, c10::IntType::get());
  }
  Value* test(const char* op, c10::ArrayRef<Value*> inputs) {
    return here_.op(op, inputs, c10::BoolType::get());
  }
  Value* stepOf(const RequestPart& part) {
    return part.key ? here_.constant(*part.key) : here_.constant(part.index);
  }

  Value* allOfStage() {
    const std::vector<Value*> tests = std::exchange(tests_, {});
    if (tests.empty()) return here_.constant(true);
    return tests.size() == 1 ? tests[0]
                             : test("aten::all", here_.list(c10::BoolType::get(), tests));
  }

  void endStage() {
    if (tests_.empty()) return;
    Value* failed = here_.constant(false);
    Node* stage =
        stages_.emplace_back(here_.node("prim::If", allOfStage(), {c10::BoolType::get()}));
    block_ = stage->addBlock();
    stage->addBlock()->registerOutput(failed);
    here_ = Builder(block_->return_node());
  }

  void checkExists(size_t /*index*/, const RequestPart& part) {
    Value* parent = parts_[part.parent];
    if (parent == nullptr || parent->type()->kind() == c10::TypeKind::TupleType || isObject(parent))
      return;
    Value* exists = part.key ? test("aten::__contains__", {parent, stepOf(part)})
                             : test("aten::gt", {integer("aten::len", parent), stepOf(part)});
    tests_.push_back(part.presence == Presence::Absent ? test("aten::__not__", exists) : exists);
  }

  void fetch(size_t index, const RequestPart& part) {
    if (part.presence == Presence::Absent) return;
    Value* parent = parts_[part.parent];
    if (parent == nullptr) {
      parts_[index] = graph_.inputs()[static_cast<size_t>(part.index) + 1];
    } else if (isObject(parent)) {
      parts_[index] = here_.attribute(parent, part.key.value(), types_[index]);
    } else {
      const bool isTuple = parent->type()->kind() == c10::TypeKind::TupleType;
      parts_[index] = here_.op(isTuple ? "prim::TupleIndex" : "aten::__getitem__",
                               {parent, stepOf(part)}, types_[index]);
    }
    if (types_[index]->kind() != c10::TypeKind::OptionalType) return;
    tests_.push_back(test(part.presence == Presence::None ? "aten::__is__" : "aten::__isnot__",
                          {parts_[index], here_.constant(IValue())}));
  }

  void narrow(size_t index, const RequestPart& part) {
    if (part.presence != Presence::Present) return;
    Value*& value = parts_[index];
    if (const auto optional = value->type()->cast<c10::OptionalType>())
      value = here_.op("prim::unchecked_cast", value, optional->getElementType());
    if (part.text) tests_.push_back(test("aten::eq", {value, here_.constant(*part.text)}));
    if (part.contiguous) tests_.push_back(test("aten::is_contiguous", value));
    if (part.dtypes != kAnyDtype) checkDtype(value, part.dtypes);
  }

  void checkDtype(Value* tensor, DtypeSet dtypes) {
    std::vector<int64_t> codes;
    for (int64_t code = 0; code <= static_cast<int64_t>(c10::kBFloat16); ++code) {
      if ((dtypes & dtypeBit(static_cast<c10::ScalarType>(code))) != 0) codes.push_back(code);
    }
    Value* dtype = integer("prim::dtype", tensor);
    tests_.push_back(codes.size() == 1
                         ? test("aten::eq", {dtype, here_.constant(codes[0])})
                         : test("aten::__contains__", {here_.integers(codes), dtype}));
  }

  void checkObjectsDiffer() {
    std::vector<Value*> earlier;
    for (Value* part : parts_) {
      if (part == nullptr || !isObject(part)) continue;
      for (Value* other : earlier) tests_.push_back(test("aten::__isnot__", {part, other}));
      earlier.push_back(part);
    }
  }

  void checkDevices() {
    if (plan_.device == DeviceRule::Any) return;
    const auto deviceOf = [&](Value* tensor) {
      return here_.op("prim::device", tensor, c10::DeviceObjType::get());
    };
    Value* anchor = here_.op("aten::__getitem__", {ConstantPool::listIn(graph_), here_.constant(0)},
                             c10::TensorType::get());
    const bool onCpu = plan_.device == DeviceRule::Cpu;
    tests_.push_back(test(onCpu ? "prim::is_cpu" : "prim::is_cuda", anchor));
    Value* device = onCpu ? nullptr : deviceOf(anchor);
    for (Value* part : parts_) {
      if (part != nullptr && isTensor(part))
        tests_.push_back(onCpu ? test("prim::is_cpu", part)
                               : test("aten::eq", {deviceOf(part), device}));
    }
    for (size_t i = 1; i < parts_.size(); ++i) {
      if (plan_.parts[i].namesModelDevice)
        tests_.push_back(test("aten::eq", {parts_[i], deviceOf(anchor)}));
    }
  }

  Value* sumOf(const LinearSum& sum) {
    std::vector<Value*> terms;
    for (const auto& [measure, coefficient] : sum.terms) {
      terms.push_back(coefficient == 1 ? measures_[measure]
                                       : integer("aten::mul", {measures_[measure],
                                                               here_.constant(coefficient)}));
    }
    return terms.size() == 1 ? terms[0]
                             : integer("aten::sum", here_.list(c10::IntType::get(), terms));
  }

  Value* valueOf(const LinearSum& sum) {
    return integer("aten::add", {sumOf(sum), here_.constant(sum.constant)});
  }

  Value* measureOf(const Measure& measure) {
    Value* part = parts_[measure.part];
    switch (measure.kind) {
      case Measure::Kind::Rank: return integer("aten::dim", part);
      case Measure::Kind::Numel: return integer("aten::numel", part);
      case Measure::Kind::Size:
        return integer("aten::size", {part, here_.constant(measure.parameter)});
      case Measure::Kind::Length: return integer("aten::len", part);
      case Measure::Kind::Scalar:
      case Measure::Kind::Item: return isInt(part) ? part : integer("aten::Int", part);
      case Measure::Kind::Total:
      case Measure::Kind::Span: TORCH_INTERNAL_ASSERT(false, "stock ops measure no elements");
      case Measure::Kind::Quotient:
        return integer("aten::floordiv",
                       {valueOf(measure.operands[0]), here_.constant(measure.parameter)});
      case Measure::Kind::Product: break;
    }
    return integer("aten::mul", c10::fmap(measure.operands, [&](const LinearSum& factor) {
                     Value* count = integer("prim::max", {valueOf(factor), here_.constant(0)});
                     tests_.push_back(test("aten::le", {count, here_.constant(kMaxPlanValue)}));
                     return count;
                   }));
  }

  void checkMeasurable(const Measure& measure) {
    Value* part = parts_[measure.part];
    if (measure.kind == Measure::Kind::Size)
      tests_.push_back(
          test("aten::gt", {integer("aten::dim", part), here_.constant(measure.parameter)}));
    if (measure.kind != Measure::Kind::Item) return;
    tests_.push_back(test("aten::eq", {integer("aten::numel", part), here_.constant(1)}));
    tests_.push_back(test("aten::__not__", test("prim::is_meta", part)));
    checkDtype(part, kIndexDtypes);
  }

  void checkConditions() {
    for (const Measure& measure : plan_.measures) checkMeasurable(measure);
    endStage();
    for (const Measure& measure : plan_.measures) measures_.push_back(measureOf(measure));
    for (const auto& [sum, relation] : plan_.conditions) {
      const char* op = relation == Relation::Positive ? "aten::gt"
                       : relation == Relation::Zero   ? "aten::eq"
                                                      : "aten::ne";
      tests_.push_back(test(op, {sumOf(sum), here_.constant(-sum.constant)}));
    }
  }

  const RequestPlan& plan_;
  const std::vector<TypePtr>& types_;
  Graph& graph_;
  Block* block_;
  Builder here_;
  std::vector<Value*> parts_;
  std::vector<Value*> measures_;
  std::vector<Value*> tests_;
  std::vector<Node*> stages_;
};

}  // namespace

Value* emitGuard(const Assumptions::Guard& guard, Block* block, bool stockOps) {
  if (stockOps) return StockGuard(guard, block).emit();
  Graph& graph = *block->owningGraph();
  const Builder here(block->return_node());
  Value* arguments = here.tuple(graph.inputs().slice(1));
  return here.op("recfuse::request_matches",
                 {here.constant(encodePlan(guard.plan)), ConstantPool::listIn(graph), arguments},
                 c10::BoolType::get());
}

}  // namespace recfuse
