#include "ops/lookup/lookup_bags.h"

#include <algorithm>

#include "ops/offsets/offsets.h"

namespace recfuse {

bool BagReader::read(const BagSource& source, TensorSpan inputs) {
  const auto isIndices = [&](const at::Tensor& tensor, int64_t rank) {
    return isPlain(tensor, device_) && tensor.dim() == rank && isIndexType(tensor.scalar_type());
  };
  const at::Tensor& ids = inputs[0];
  // Below 2^31 ids, no cast of their offsets changes them.
  if (!isIndices(ids, 1) || ids.numel() > INT32_MAX) return false;
  Key key{integersOf(ids), {},          nullptr,    c10::ScalarType::Undefined, source.bounds,
          ids.stride(0),   ids.numel(), ids.numel()};
  if (source.weighted) {
    const at::Tensor& weights = inputs[source.weightsInput()];
    if (!isPlain(weights, device_) || weights.sizes() != ids.sizes() || !weights.is_contiguous())
      return false;
    key.weights = bytesOf(weights);
    key.weightsType = weights.scalar_type();
  }
  if (source.bounds == Bounds::OnePerBag) {
    keys_.push_back(key);
    return true;
  }
  const at::Tensor& bounds = inputs[1];
  if (!isIndices(bounds, source.packedKeys > 0 ? 2 : 1) || !bounds.is_contiguous()) return false;
  key.bounds = integersOf(bounds);
  key.bags = bounds.size(-1) - (source.bounds == Bounds::Offsets ? 1 : 0);
  if (key.bags < 0) return false;
  if (source.bounds != Bounds::Lengths) return readOffsets(key, bounds);
  if (!source.sized) return readLengths(source, key, bounds, nullptr);
  const at::Tensor& sizes = inputs[source.sizesInput()];
  return areKeySizes(sizes, source) &&
         readLengths(source, key, bounds, sizes.const_data_ptr<int64_t>());
}

bool BagReader::readOffsets(Key key, const at::Tensor& offsets) {
  const bool hasLast = key.boundsKind == Bounds::Offsets;
  key.boundsKind = Bounds::Starts;
  keys_.push_back(key);
  if (onGrid_) return true;
  const int64_t count = offsets.numel();
  return count > 0 && withTyped(key.bounds, [&](const auto* items) {
           const int64_t last = items[count - 1];
           return items[0] == 0 && std::is_sorted(items, items + count) &&
                  (hasLast ? last == key.idCount : last <= key.idCount);
         });
}

bool BagReader::readLengths(const BagSource& source, Key key, const at::Tensor& lengths,
                            const int64_t* sizes) {
  const ScanSpec& scan = source.scan;
  const bool packed = source.packedKeys > 0;
  if (!isIndexType(scan.castBefore.value_or(c10::kLong)) ||
      !isIndexType(scan.castAfter.value_or(c10::kLong)))
    return false;
  if (packed &&
      (scan.rules == ScanRules::Fb || lengths.size(0) != static_cast<int64_t>(source.packedKeys)))
    return false;
  if (onGrid_ && sizes == nullptr) {
    if (lengths.numel() > INT32_MAX || (lengths.numel() == 0 && key.idCount > 0)) return false;
    readLengthsOnGrid(source, key, lengths);
    return true;
  }
  int64_t boundsPerKey = key.bags;
  if (onGrid_) {
    key.bounds = scanLater(lengths, lengths.size(0), key.bags);
    key.boundsKind = Bounds::Starts;
    ++boundsPerKey;
  }
  int64_t idsLeft = key.idCount;
  for (size_t i = 0; i < std::max<size_t>(source.packedKeys, 1); ++i) {
    key.idCount = onGrid_ ? sizes[i] : sumLengths(key.bounds, key.bags);
    if (key.idCount < 0 || key.idCount > idsLeft || (sizes != nullptr && key.idCount != sizes[i]))
      return false;
    keys_.push_back(key);
    idsLeft -= key.idCount;
    key.bounds = advance(key.bounds, boundsPerKey);
    key.ids = advance(key.ids, key.idCount * key.idStep);
    if (key.weights != nullptr) key.weights += key.idCount * c10::elementSize(key.weightsType);
  }
  return idsLeft == 0;
}

Integers BagReader::scanLater(const at::Tensor& lengths, int64_t rows, int64_t count) {
  const at::Tensor& offsets =
      offsets_.emplace_back(lengths.new_empty({rows * (count + 1)}, c10::kLong));
  scans_.push_back(
      {integersOf(lengths), integersOf(offsets), rows, count, ScanKind::Complete, true});
  return integersOf(offsets);
}

void BagReader::readLengthsOnGrid(const BagSource& source, Key key, const at::Tensor& lengths) {
  key.bounds = scanLater(lengths, 1, lengths.numel());
  key.boundsKind = source.packedKeys > 0 ? Bounds::Offsets : Bounds::Starts;
  if (source.packedKeys > 0) key.totalAt = static_cast<int32_t>(lengths.numel());
  for (size_t i = 0; i < std::max<size_t>(source.packedKeys, 1); ++i) {
    keys_.push_back(key);
    key.bounds = advance(key.bounds, key.bags);
    key.totalAt -= static_cast<int32_t>(key.bags);
  }
}

void BagReader::scanLengths() const { runScans(scans_, device_); }

}  // namespace recfuse
