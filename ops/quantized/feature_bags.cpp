#include "ops/quantized/feature_bags.h"

#include <algorithm>

namespace recfuse {
namespace {

// Hands out consecutive runs of the elements of cat(parts).
class PartCursor {
 public:
  explicit PartCursor(TensorSpan parts) : parts_(parts) {}

  // Whether the parts are dense, on the CPU and of one dtype. They must be 1-D, unless `anyRank`.
  bool open(bool anyRank = false) {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const at::Tensor& part = parts_[i];
      if (!isPlain(part, c10::kCPU) || !part.is_contiguous() || (part.dim() != 1 && !anyRank) ||
          part.dtype() != parts_[0].dtype())
        return false;
      size_ += part.numel();
    }
    dtype_ = parts_[0].scalar_type();
    elementSize_ = parts_[0].element_size();
    // Below 2^31 ids, no cast of their offsets changes them.
    return size_ <= INT32_MAX;
  }

  int64_t size() const { return size_; }
  c10::ScalarType dtype() const { return dtype_; }

  // False if the run would leave its part.
  bool take(int64_t count, char*& run) {
    while (left_ == 0 && count > 0 && !parts_.empty()) {
      const at::Tensor& part = parts_.take(1)[0];
      next_ = bytesOf(part);
      left_ = part.numel();
    }
    if (count < 0 || count > left_) return false;
    run = std::exchange(next_, next_ + count * elementSize_);
    left_ -= count;
    return true;
  }

 private:
  TensorSpan parts_;
  c10::ScalarType dtype_ = c10::ScalarType::Undefined;
  int64_t elementSize_ = 0;
  int64_t size_ = 0;
  char* next_ = nullptr;
  int64_t left_ = 0;
};

class BagFinder {
 public:
  BagFinder(const TableBatch& batch, const BatchArguments& arguments)
      : batch_(batch),
        arguments_(arguments),
        ids_(arguments.ids),
        bounds_(arguments.bounds),
        weights_(arguments.weights) {}

  std::optional<BatchBags> run() {
    if (!openAll()) return std::nullopt;
    if (!batch_.tiled.empty()) return readTiled();
    const int64_t keys = keyCount();
    const int64_t bags = bounds_.size() - (batch_.scan ? 0 : 1);
    if (keys <= 0 || bags <= 0 || bags % keys != 0) return std::nullopt;
    BatchBags found{.rows = bags / keys};
    found.features.reserve(static_cast<size_t>(keys));
    const bool read = batch_.scan ? readLengths(keys, found) : readOffsets(keys, found);
    if (!read || (batch_.permute && !permute(found.features))) return std::nullopt;
    int64_t ids = 0;
    for (const FeatureBags& feature : found.features) ids += feature.idCount;
    if (ids != expectedIds().value_or(ids) || ids > INT32_MAX) return std::nullopt;
    if (batch_.pooling != Pooling::None) return found;
    found.rows = ids;
    for (FeatureBags& feature : found.features) {
      feature.weights = nullptr;
      feature.count = feature.idCount;
      feature.boundsKind = Bounds::OnePerBag;
    }
    return found;
  }

 private:
  bool isWeighted() const { return !arguments_.weights.empty(); }

  bool openAll() {
    if (!ids_.open() || !isIndexType(ids_.dtype()) ||
        !bounds_.open(batch_.permute && batch_.boundParts == 1) || !isIndexType(bounds_.dtype()))
      return false;
    if (isWeighted() &&
        (!weights_.open() || weights_.dtype() != c10::kFloat || weights_.size() != ids_.size()))
      return false;
    const ScanSpec scan = batch_.scan.value_or(ScanSpec{});
    const c10::ScalarType summed = scan.castBefore.value_or(bounds_.dtype());
    const c10::ScalarType offsets = scan.castAfter.value_or(summed);
    return isIndexType(summed) && isIndexType(offsets) &&
           (batch_.pruning == Pruning::None || offsets == ids_.dtype());
  }

  int64_t keyCount() const {
    if (!batch_.permute) return std::ssize(batch_.features);
    if (batch_.permute->layout == JaggedLayout::Keyed) return batch_.permute->keys;
    return arguments_.bounds[0].dim() == 2 ? arguments_.bounds[0].size(0) : 0;
  }

  std::optional<int64_t> expectedIds() const {
    return !batch_.permute || batch_.permute->sizeIsInputSize ? ids_.size() : arguments_.size;
  }

  bool add(Integers bounds, int64_t count, BatchBags& found) {
    char* ids = nullptr;
    char* weights = nullptr;
    if (!ids_.take(count, ids) || (isWeighted() && !weights_.take(count, weights))) return false;
    found.features.push_back({{ids, ids_.dtype() == c10::kLong},
                              reinterpret_cast<const float*>(weights),
                              bounds,
                              count,
                              found.rows,
                              batch_.scan ? Bounds::Lengths : Bounds::Offsets});
    return true;
  }

  bool readLengths(int64_t keys, BatchBags& found) {
    Integers lengths{nullptr, bounds_.dtype() == c10::kLong};
    for (int64_t key = 0; key < keys; ++key) {
      if (!bounds_.take(found.rows, lengths.data) ||
          !add(lengths, sumLengths(lengths, found.rows), found))
        return false;
    }
    return true;
  }

  // One user's bag is pooled once.
  std::optional<BatchBags> readTiled() {
    const int64_t rows = *arguments_.size;
    if (rows <= 0 || rows > INT32_MAX / std::max(ids_.size(), bounds_.size() + 1))
      return std::nullopt;
    BatchBags found;
    Integers lengths{nullptr, bounds_.dtype() == c10::kLong};
    for (size_t i = 0; i < batch_.tiled.size(); ++i) {
      found.rows = batch_.tiled[i] ? 1 : rows;
      if (arguments_.bounds[i].numel() != found.rows || !bounds_.take(found.rows, lengths.data))
        return std::nullopt;
      const int64_t count = sumLengths(lengths, found.rows);
      if (count != arguments_.ids[i].numel() || !add(lengths, count, found)) return std::nullopt;
      found.features.back().copies = rows - found.rows;
    }
    found.rows = rows;
    return found;
  }

  bool readOffsets(int64_t keys, BatchBags& found) {
    const Integers offsets = integersOf(arguments_.bounds[0]);
    return withTyped(offsets, [&](const auto* items) {
      if (items[0] != 0 || !std::is_sorted(items, items + bounds_.size())) return false;
      for (int64_t first = 0; first < keys * found.rows; first += found.rows) {
        if (!add(advance(offsets, first), items[first + found.rows] - items[first], found))
          return false;
      }
      return true;
    });
  }

  bool permute(std::vector<FeatureBags>& keys) const {
    std::vector<FeatureBags> features;
    features.reserve(batch_.order.size());
    for (const int64_t key : batch_.order) {
      if (key >= std::ssize(keys)) return false;
      features.push_back(keys[static_cast<size_t>(key)]);
    }
    keys = std::move(features);
    return true;
  }

  const TableBatch& batch_;
  const BatchArguments& arguments_;
  PartCursor ids_;
  PartCursor bounds_;
  PartCursor weights_;
};

}  // namespace

std::optional<BatchBags> findBags(const TableBatch& batch, const BatchArguments& arguments) {
  return BagFinder(batch, arguments).run();
}

}  // namespace recfuse
