#include "runtime/compare/changes.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <fmt/format.h>

namespace recfuse {
namespace {

constexpr double kShareOfSpread = 0.15;
// Without a spread: of the size of the values, or of 1 if they are smaller.
constexpr double kShareOfSize = 0.02;
constexpr int64_t kFewestForSpread = 32;
// Of the ids in a result.
constexpr double kMostLost = 0.05;
// A result this narrow has a task in each column.
constexpr int64_t kMostTasks = 16;

// One result, or one column of it, in all the requests.
struct Floats {
  std::vector<at::Tensor> references;
  std::vector<at::Tensor> values;
};

struct Ids {
  int64_t count = 0;
  int64_t lost = 0;
  // From the better half of each row, which shows a change of order too.
  int64_t lostInFront = 0;
};

// Masks would widen the spread. Most leave their values unchanged, and the median withstands the
// others.
double defaultLimit(const at::Tensor& reference, const at::Tensor& change) {
  constexpr double kMediansInSpread = 6;
  constexpr double kRounding = 1e-5;
  const at::Tensor finite = reference.masked_select(reference.isfinite());
  const at::Tensor changed =
      reference.masked_select(reference.isfinite().logical_and_(change.ne(0)));
  const at::Tensor& own = changed.numel() >= kFewestForSpread ? changed : finite;
  const double size = own.numel() > 0 ? own.abs().median().item<double>() : 0;
  if (own.numel() < kFewestForSpread) return kShareOfSize * std::max(size, 1.0);
  const double spread =
      std::min(own.std().item<double>(),
               kMediansInSpread * own.sub(own.median()).abs_().median().item<double>());
  return std::max(kShareOfSpread * spread, kRounding * size);
}

at::Tensor sortedRows(const at::Tensor& ids) {
  return std::get<0>(ids.to(at::kLong).sort(-1)).contiguous();
}

// How many of the first's items are not in the same row of the second.
int64_t countLost(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor own = first.to(at::kLong).contiguous();
  const at::Tensor other = sortedRows(second);
  return at::searchsorted(other, own, false, true)
      .eq(at::searchsorted(other, own))
      .sum()
      .item<int64_t>();
}

// Labels and counts repeat within a row, and each must keep its own place.
void addIds(Ids& ids, const Pair& pair) {
  const bool ranks = pair.first.isTensor() && pair.first.toTensor().dim() > 1 &&
                     sortedRows(pair.first.toTensor()).diff().ne(0).all().item<bool>();
  const int64_t width = ranks ? pair.first.toTensor().size(-1) : 1;
  const at::Tensor first = elementsOf(pair.first).view({-1, width});
  const at::Tensor second = elementsOf(pair.second).view({-1, width});
  ids.count += first.numel();
  ids.lost += countLost(first, second);
  ids.lostInFront +=
      countLost(first.slice(1, 0, (width + 1) / 2), second.slice(1, 0, (width + 1) / 2));
}

void addFloats(std::map<std::string, Floats>& all, const std::string& place, const Pair& pair) {
  const bool hasTasks = pair.first.isTensor() && pair.first.toTensor().dim() == 2 &&
                        pair.first.toTensor().size(1) <= kMostTasks;
  const int64_t columns = hasTasks ? pair.first.toTensor().size(1) : 1;
  for (int64_t column = 0; column < columns; ++column) {
    const auto own = [&](const c10::IValue& value) {
      const at::Tensor elements = elementsOf(value).view({-1, columns}).select(1, column);
      return (elements.is_complex() ? elements.abs() : elements).to(at::kDouble);
    };
    Floats& floats = all[columns > 1 ? fmt::format("{}[:, {}]", place, column) : place];
    floats.references.push_back(own(pair.first));
    floats.values.push_back(own(pair.second));
  }
}

}  // namespace

Judgement judgeChanges(const Pairing& pairing, Tolerance& tolerance) {
  Judgement judged{.differences = pairing.differences};
  Changes& changes = judged.changes;
  std::map<std::string, Floats> floats;
  std::map<std::string, Ids> ids;
  std::map<size_t, int64_t> rows;
  for (const Pair& pair : pairing.pairs) {
    const std::string place = pair.place.substr(pair.place.find(": ") + 2);
    const at::Tensor elements = elementsOf(pair.first);
    // Arguments are seldom written to.
    const bool isResult = place.starts_with("the result");
    if (elements.numel() == 0 ||
        (!isResult && whereEqual(elements, elementsOf(pair.second)).all().item<bool>()))
      continue;
    const bool hasRows = pair.first.isTensor() && pair.first.toTensor().dim() > 0;
    rows[pair.request] = std::max(rows[pair.request], hasRows ? pair.first.toTensor().size(0) : 1);
    c10::isIntegralType(elements.scalar_type(), true) ? addIds(ids[place], pair)
                                                      : addFloats(floats, place, pair);
  }
  for (const auto& each : rows) changes.rows += each.second;

  int64_t count = 0;
  for (const auto& [place, own] : floats) {
    const at::Tensor reference = at::cat(own.references);
    const at::Tensor value = at::cat(own.values);
    const at::Tensor change = value.sub(reference)
                                  .abs_()
                                  .nan_to_num_(INFINITY, INFINITY)
                                  .masked_fill_(whereEqual(reference, value), 0);
    if (!tolerance.given && !tolerance.limits.contains(place))
      tolerance.limits[place] = defaultLimit(reference, change);
    const double limit = tolerance.given ? *tolerance.given : tolerance.limits[place];
    const auto largest = change.max().item<double>();
    if (largest > limit)
      judged.differences.push_back(fmt::format(
          "{} changes by up to {:.3g}, and its tolerance is {:.3g}", place, largest, limit));
    if (largest > 0) judged.strain += change.div(limit).square_().mean().item<double>();
    changes.largest = std::max(changes.largest, largest);
    changes.limit = std::max(changes.limit, limit);
    changes.mean += change.sum().item<double>();
    count += change.numel();
  }
  changes.mean /= static_cast<double>(std::max<int64_t>(count, 1));

  const double mostLost = std::min(tolerance.given.value_or(kMostLost), kMostLost);
  for (const auto& [place, own] : ids) {
    const auto shareOf = [count = static_cast<double>(own.count)](int64_t part) {
      return static_cast<double>(part) / count;
    };
    const int64_t lost = std::max(own.lost, own.lostInFront);
    if (static_cast<double>(lost) > std::ceil(mostLost * static_cast<double>(own.count))) {
      judged.differences.push_back(
          fmt::format("{:.1f}% of the items in {} keep their places, and {:g}% must",
                      100 - 100 * shareOf(lost), place, 100 - 100 * mostLost));
    }
    if (lost > 0) judged.strain += shareOf(lost) / mostLost;
    changes.itemsKept = std::min(changes.itemsKept.value_or(1), 1 - shareOf(own.lost));
  }
  return judged;
}

}  // namespace recfuse
