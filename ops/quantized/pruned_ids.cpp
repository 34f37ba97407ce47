// FBGEMM's two maps from ids to the rows that pruning kept. Both give -1 for a row that is gone.
#include "ops/quantized/feature_bags.h"

namespace recfuse {
namespace {

// MurmurHash3's finalizers, by which FBGEMM places an id of each dtype.
uint64_t hashOf(int32_t id) {
  auto bits = static_cast<uint32_t>(id);
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

uint64_t hashOf(int64_t id) {
  auto bits = static_cast<uint64_t>(id);
  bits = (bits ^ (bits >> 33)) * 0xff51afd7ed558ccdU;
  bits = (bits ^ (bits >> 33)) * 0xc4ceb9fe1a85ec53U;
  return bits ^ (bits >> 33);
}

// `slots` are pairs of an id and its row. Empty if all are taken by others.
template <class Id, class Entry>
std::optional<int64_t> probe(Id id, const Entry* slots, uint64_t capacity) {
  uint64_t slot = hashOf(id) % capacity;
  for (uint64_t tried = 0; tried < capacity; ++tried) {
    if (slots[slot * 2] == -1) return -1;
    if (slots[slot * 2] == id) return slots[slot * 2 + 1];
    slot = slot + 1 == capacity ? 0 : slot + 1;
  }
  return std::nullopt;
}

template <class Id, class Entry>
bool pruneFeature(const TableBatch& batch, size_t feature, c10::ArrayRef<Id> ids, const Entry* map,
                  int64_t* rows) {
  const int64_t start = batch.mapStarts[feature];
  const int64_t capacity = batch.mapStarts[feature + 1] - start;
  const int64_t limit =
      batch.checkBeforePruning ? batch.checkBeforePruning->rows[feature] : INT64_MAX;
  for (const Id id : ids) {
    if (id < -1 || id >= limit) return false;
    std::optional<int64_t> row;
    if (capacity == 0) {
      row = id;
    } else if (batch.pruning == Pruning::Hash) {
      row = probe(id, map + start * 2, static_cast<uint64_t>(capacity));
    } else if (id >= 0 && id < capacity) {
      row = map[start + id];
    }
    if (!row || *row != static_cast<Id>(*row)) return false;
    *rows++ = *row;
  }
  return true;
}

}  // namespace

bool pruneIds(const TableBatch& batch, const at::Tensor& map, BatchBags& bags) {
  const bool hashes = batch.pruning == Pruning::Hash;
  if (!isPlain(map, c10::kCPU) || !isIndexType(map.scalar_type()) || !map.is_contiguous() ||
      map.dim() != (hashes ? 2 : 1) || (hashes && map.size(1) != 2) ||
      map.size(0) < batch.mapStarts.back())
    return false;
  size_t total = 0;
  for (const FeatureBags& feature : bags.features) total += static_cast<size_t>(feature.idCount);
  bags.prunedIds.resize(total);
  int64_t* rows = bags.prunedIds.data();
  for (size_t i = 0; i < bags.features.size(); ++i) {
    FeatureBags& feature = bags.features[i];
    const bool valid = withTyped(feature.ids, [&](const auto* ids) {
      return withTyped(integersOf(map), [&](const auto* entries) {
        return pruneFeature(batch, i, c10::ArrayRef(ids, static_cast<size_t>(feature.idCount)),
                            entries, rows);
      });
    });
    if (!valid) return false;
    feature.ids = {reinterpret_cast<char*>(rows), true};
    rows += feature.idCount;
  }
  return true;
}

}  // namespace recfuse
