#pragma once

#include "passes/specializer/specializer.h"

namespace recfuse {

// Joins what the two branches of an undecided prim::If left behind: their results, and their
// changes to older containers. Whatever differs becomes an output of the new node.
class BranchMerger {
 public:
  using Trials = std::array<Specializer::Trial, 2>;

  // With `pairCells`, two new containers of one shape become a single container of merged items.
  BranchMerger(Specializer& specializer, Node* merged, const Trials& trials, CellId firstNewCell,
               bool pairCells)
      : specializer_(specializer),
        merged_(merged),
        trials_(trials),
        firstNewCell_(firstNewCell),
        pairCells_(pairCells) {}

  // On failure the heap is as before, and the caller tries again: with the conflicts built before
  // the branch, or if there are none, without pairing.
  std::optional<Abstracts> merge(Node* source);
  const std::set<CellId>& conflicts() const { return conflicts_; }

 private:
  const Cell& finalCell(size_t branch, CellId id) const;
  Abstract mergeValues(const Abstract& a, const Abstract& b, const TypePtr& declared);
  Cell mergeCells(const Cell& a, const Cell& b);
  std::optional<Abstract> pair(const Abstract& a, const Abstract& b);
  Abstract output(const Abstract& a, const Abstract& b, const TypePtr& declared);

  Specializer& specializer_;
  Node* merged_;
  const Trials& trials_;
  CellId firstNewCell_;
  bool pairCells_;
  bool pairingHolds_ = true;
  std::set<CellId> conflicts_;
  // For each paired cell: its partner, and what the two became.
  std::map<CellId, std::pair<CellId, Abstract>> pairs_;
  std::map<std::pair<Value*, Value*>, Value*> outputs_;
};

}  // namespace recfuse
