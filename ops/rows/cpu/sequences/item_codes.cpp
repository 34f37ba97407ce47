#include "ops/rows/cpu/sequences/item_codes.h"

#include <torch/library.h>

#include <cfloat>
#include <cmath>
#include <set>
#include <span>

#include "ops/core/fused_op.h"
#include "ops/core/tensors.h"

namespace recfuse::rows {
namespace {

// A smaller table stays in the cache. Sums of more columns could overflow.
constexpr int64_t kFewestFloats = int64_t{1} << 18;
constexpr int64_t kShallowest = 16;
constexpr int64_t kDeepest = 4096;
// A table that changes with nearly each request is never encoded.
constexpr int kUsesBeforeEncoding = 2;

struct Registry {
  std::mutex mutex;
  std::set<ItemCodes*> all;
};

// Never destroyed, since a model may outlive the statics of this library.
Registry& registry() {
  static auto* const own = new Registry;
  return *own;
}

}  // namespace

ItemCodes::ItemCodes() {
  const std::scoped_lock lock(registry().mutex);
  registry().all.insert(this);
}

ItemCodes::~ItemCodes() {
  const std::scoped_lock lock(registry().mutex);
  registry().all.erase(this);
}

at::Tensor ItemCodes::of(const at::Tensor& table, const ItemRows& items) {
  // torch counts no writes to a tensor that was loaded in inference mode.
  if (items.count * items.depth < kFewestFloats || items.depth < kShallowest ||
      items.depth > kDeepest || table.is_inference())
    return {};
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return {};
  // Only this holds a table that was replaced.
  std::erase_if(entries_, [](const Entry& each) {
    return !each.stamp.holds() || each.stamp.tensor().use_count() == 1;
  });
  auto entry = std::ranges::find_if(entries_, [&](const Entry& each) {
    return each.items == items && each.simd == cpu::simd() && each.stamp.tensor().is_same(table);
  });
  if (entry == entries_.end()) entry = entries_.insert(entry, {items, cpu::simd(), {table, true}});
  if (!entry->codes.defined() && ++entry->uses > kUsesBeforeEncoding) {
    const int64_t padded = (items.count + kPaddedColumns - 1) / kPaddedColumns * kPaddedColumns;
    entry->codes = emptyOnCpu({padded * bytesOfCodes(items.depth)}, c10::kByte).zero_();
    for (int64_t item = 0; item < items.count; ++item)
      encodeItem(items.first + item * items.stride, items.depth, bytesOf(entry->codes), item);
  }
  return entry->codes;
}

void ItemCodes::writeRows(const at::Tensor& table, const at::Tensor& rows,
                          const at::Tensor& values) {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<Entry*> following;
  for (ItemCodes* codes : registry().all) {
    const size_t before = following.size();
    std::unique_lock own(codes->mutex_);
    for (Entry& entry : codes->entries_) {
      if (entry.codes.defined() && entry.simd == cpu::simd() && entry.stamp.holds() &&
          entry.stamp.tensor().is_alias_of(table) && table.scalar_type() == c10::kFloat &&
          table.is_contiguous() && table.stride(0) == entry.items.stride &&
          entry.items.first >= table.const_data_ptr<float>() &&
          (entry.items.first - table.const_data_ptr<float>()) % entry.items.stride +
                  entry.items.depth <=
              entry.items.stride)
        following.push_back(&entry);
    }
    if (following.size() > before) locks.push_back(std::move(own));
  }
  table.index_copy_(0, rows, values);
  for (Entry* entry : following) {
    const ItemRows& items = entry->items;
    const int64_t skipped = (items.first - table.const_data_ptr<float>()) / items.stride;
    const at::Tensor changed = rows.contiguous();
    for (const int64_t row : c10::IntArrayRef(changed.const_data_ptr<int64_t>(), changed.numel())) {
      if (const int64_t item = row - skipped; item >= 0 && item < items.count)
        encodeItem(items.first + item * items.stride, items.depth, bytesOf(entry->codes), item);
    }
    entry->stamp = {entry->stamp.tensor(), true};
  }
}

std::optional<QueryCode> encodeQuery(const float* query, int64_t depth, int8_t* levels) {
  constexpr double kSmallest = 1e-12;
  constexpr double kLargest = 1e12;
  constexpr double kMostLevel = 63;
  double most = 0;
  double squares = 0;
  for (const double column : std::span(query, depth)) {
    most = std::max(most, std::abs(column));
    squares += column * column;
  }
  if (!(squares < kLargest * kLargest) || most < kSmallest) return std::nullopt;
  QueryCode code{levels, static_cast<float>(most / kMostLevel)};
  double errors = 0;
  std::fill_n(levels + depth, 3, 0);
  for (int64_t i = 0; i < depth; ++i) {
    levels[i] = static_cast<int8_t>(std::lrint(query[i] / code.scale));
    code.levelSum += levels[i];
    errors += std::pow(query[i] - static_cast<double>(code.scale) * levels[i], 2);
  }
  // For the rounding of the dot product in float32, of the norms, and of the bound itself.
  const double slack = static_cast<double>(depth + 16) * FLT_EPSILON;
  code.norm = static_cast<float>(std::sqrt(squares) * (1 + 2 * slack));
  code.error = static_cast<float>(std::sqrt(errors) * (1 + slack) + slack * code.norm);
  return code;
}

TORCH_LIBRARY_FRAGMENT(recfuse_tools, library) {
  library.def("write_rows(Tensor(a!) table, Tensor rows, Tensor values) -> ()",
              ItemCodes::writeRows);
}

}  // namespace recfuse::rows
