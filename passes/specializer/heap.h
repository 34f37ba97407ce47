// The lists, dicts and objects that exist only in the specializer's mind, with undo.
#pragma once

#include <deque>
#include <map>

#include "passes/specializer/abstract.h"

namespace recfuse {

// A longer list that an op returns, or that the module holds, is passed around whole.
inline constexpr int64_t kMaxKnownItems = 8192;

struct Cell {
  TypePtr type;
  // A list's items, a dict's values, or an object's fields by slot.
  Abstracts items;
  std::vector<IValue> keys;
  std::unordered_map<std::string, size_t> positions;  // by the keys' fingerprints
  // Once something needs the real container, it is built, and its contents are no longer known.
  Value* escaped = nullptr;
  // Or the real one exists, and its contents are known all the same: see arguments.cpp.
  Value* mirrored = nullptr;

  std::optional<size_t> find(const IValue& key) const {
    const auto found = positions.find(fingerprint(key));
    return found == positions.end() ? std::nullopt : std::optional(found->second);
  }
  void set(const IValue& key, Abstract item) {
    const auto [found, added] = positions.try_emplace(fingerprint(key), items.size());
    if (added) {
      keys.push_back(key);
      items.emplace_back();
    }
    items[found->second] = std::move(item);
  }
  bool hasShapeOf(const Cell& other) const {
    return escaped == nullptr && other.escaped == nullptr && mirrored == other.mirrored &&
           *type == *other.type && items.size() == other.items.size() &&
           positions == other.positions;
  }
};

class Heap {
 public:
  using Changes = std::map<CellId, Cell>;

  Abstract allocate(Cell cell) {
    Abstract reference{.kind = Abstract::Kind::Cell, .type = cell.type, .cell = cells_.size()};
    cells_.push_back(std::move(cell));
    return reference;
  }
  size_t size() const { return cells_.size(); }
  const Cell& read(CellId id) const { return cells_[id]; }
  Cell& write(CellId id) {
    if (!attempts_.empty() && id < attempts_.back().firstNewCell)
      attempts_.back().before.try_emplace(id, cells_[id]);
    return cells_[id];
  }

  // Each begin() is ended by commit() or rollback().
  void begin() { attempts_.push_back({cells_.size(), {}}); }
  void commit() {
    Changes before = std::move(attempts_.back().before);
    attempts_.pop_back();
    if (attempts_.empty()) return;
    before.erase(before.lower_bound(attempts_.back().firstNewCell), before.end());
    attempts_.back().before.merge(before);
  }
  // Restores the older cells, and returns what they had become. Newer cells stay as they are.
  Changes rollback() {
    Changes changes = std::move(attempts_.back().before);
    attempts_.pop_back();
    for (auto& [id, cell] : changes) std::swap(cell, cells_[id]);
    return changes;
  }

 private:
  struct Attempt {
    CellId firstNewCell;
    Changes before;
  };

  std::deque<Cell> cells_;
  std::vector<Attempt> attempts_;
};

}  // namespace recfuse
