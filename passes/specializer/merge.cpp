#include "passes/specializer/merge.h"

namespace recfuse {

using Kind = Abstract::Kind;

std::optional<Abstracts> BranchMerger::merge(Node* source) {
  Heap& heap = specializer_.heap_;
  std::set<CellId> changed;
  for (const auto& trial : trials_) {
    for (const auto& change : trial.changes) changed.insert(change.first);
  }
  for (const CellId id : changed) {
    if (!finalCell(0, id).hasShapeOf(finalCell(1, id))) conflicts_.insert(id);
  }
  if (!conflicts_.empty()) return std::nullopt;

  // Copies, since making an output may let one of these cells escape.
  std::map<CellId, std::pair<Cell, Cell>> sides;
  for (const CellId id : changed) sides[id] = {finalCell(0, id), finalCell(1, id)};
  heap.begin();
  Abstracts results;
  for (size_t i = 0; i < source->outputs().size(); ++i) {
    results.push_back(mergeValues(trials_[0].results[i], trials_[1].results[i],
                                  plainType(source->output(i)->type())));
  }
  Heap::Changes joined;
  for (const auto& [id, cells] : sides) joined[id] = mergeCells(cells.first, cells.second);

  // An output may have made containers escape inside a branch. Only unpaired new ones may do that.
  for (const auto& [id, cell] : heap.rollback()) {
    if (id < firstNewCell_) conflicts_.insert(id);
    pairingHolds_ = pairingHolds_ && !pairs_.contains(id);
  }
  if (!conflicts_.empty() || !pairingHolds_) return std::nullopt;
  for (auto& [id, cell] : joined) heap.write(id) = std::move(cell);
  return results;
}

const Cell& BranchMerger::finalCell(size_t branch, CellId id) const {
  const Heap::Changes& changes = trials_.at(branch).changes;
  const auto found = changes.find(id);
  return found != changes.end() ? found->second : specializer_.heap_.read(id);
}

Abstract BranchMerger::mergeValues(const Abstract& a, const Abstract& b, const TypePtr& declared) {
  if (areIdentical(a, b)) return a;
  const auto existsEverywhere = [&](const Abstract& value) {
    return value.isConstant() || value.kind == Kind::State ||
           (value.kind == Kind::Cell && value.cell < firstNewCell_);
  };
  if (a.kind == Kind::Unset && existsEverywhere(b)) return b;
  if (b.kind == Kind::Unset && existsEverywhere(a)) return a;
  if (a.kind == Kind::Tuple && b.kind == Kind::Tuple && *a.type == *b.type) {
    Abstracts elements;
    for (size_t i = 0; i < a.elements->size(); ++i) {
      elements.push_back(mergeValues((*a.elements)[i], (*b.elements)[i], a.type->containedType(i)));
    }
    return Abstract::tuple(a.type, std::move(elements));
  }
  if (auto paired = pair(a, b)) return *paired;
  return output(a, b, declared);
}

Cell BranchMerger::mergeCells(const Cell& a, const Cell& b) {
  Cell merged = a;
  const bool isObject = a.type->kind() == c10::TypeKind::ClassType;
  for (size_t i = 0; i < merged.items.size(); ++i) {
    merged.items[i] =
        mergeValues(a.items[i], b.items[i],
                    isObject ? a.type->containedType(i) : a.type->containedTypes().back());
  }
  return merged;
}

std::optional<Abstract> BranchMerger::pair(const Abstract& a, const Abstract& b) {
  const auto isNew = [&](const Abstract& value) {
    return value.kind == Kind::Cell && value.cell >= firstNewCell_;
  };
  Heap& heap = specializer_.heap_;
  if (!pairCells_ || !isNew(a) || !isNew(b) || !heap.read(a.cell).hasShapeOf(heap.read(b.cell)))
    return std::nullopt;
  if (const auto found = pairs_.find(a.cell);
      found != pairs_.end() && found->second.first == b.cell) {
    return found->second.second;
  }
  // With two partners, a container would be one thing after one branch and two after the other.
  if (pairs_.contains(a.cell) || pairs_.contains(b.cell)) pairingHolds_ = false;
  Abstract merged = heap.allocate(mergeCells(Cell(heap.read(a.cell)), Cell(heap.read(b.cell))));
  pairs_[a.cell] = {b.cell, merged};
  pairs_[b.cell] = {a.cell, merged};
  return merged;
}

Abstract BranchMerger::output(const Abstract& a, const Abstract& b, const TypePtr& declared) {
  TypePtr type = *a.type == *b.type ? a.type : declared;
  if (a.kind == Kind::Unset || b.kind == Kind::Unset)
    type = a.kind == Kind::Unset ? b.type : a.type;
  const auto useIn = [&](size_t branch, const Abstract& value) {
    Block* outer = std::exchange(specializer_.block_, trials_.at(branch).block);
    Value* result = specializer_.use(value.kind == Kind::Unset ? Abstract::unset(type) : value);
    specializer_.block_ = outer;
    return result;
  };
  Value* first = useIn(0, a);
  Value* second = useIn(1, b);
  Value*& result = outputs_[{first, second}];
  if (result == nullptr || *result->type() != *type) {
    trials_[0].block->registerOutput(first);
    trials_[1].block->registerOutput(second);
    result = merged_->addOutput()->setType(type);
  }
  return Abstract::runtime(result);
}

}  // namespace recfuse
