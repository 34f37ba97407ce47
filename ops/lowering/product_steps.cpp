#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include "ops/lowering/steps.h"

namespace recfuse::rows {
namespace {

// Fewer repeated columns than this are not worth a product of their own.
constexpr size_t kFewestShared = 8;

// A column of the left operand, with the rows of the weights that it is multiplied by.
struct Column {
  Places places;  // one for each group
  Domain domain;
  std::vector<Pack::Term> terms;
};

// In cat([a, b, a - b]) @ w, the weights of the difference can go to a and to b. That pays if one
// of them has fewer rows.
Distribution distributeDifferences(const Draft& draft, std::vector<Column>& columns) {
  Distribution moved;
  std::map<Location, Column*> byLocation;
  for (Column& column : columns) byLocation[draft.locate(column.places[0])] = &column;
  for (Column& column : columns) {
    const int writer = draft.registers[registerOf(column.places[0])].writer;
    if (column.places.size() != 1 || column.terms.size() != 1 || writer < 0) continue;
    const DraftStep& step = draft.steps[writer];
    if (step.action != Action::Map || step.operation != Operation::Sub) continue;
    const int64_t element = column.places[0] & UINT32_MAX;
    const auto operand = [&](size_t i) -> Column* {
      const Reference& reference = step.operands[i];
      Location location = draft.locate(Place{reference.registerId} << 32);
      location.column +=
          reference.offsets[element / step.width] + (reference.splat ? 0 : element % step.width);
      const auto found = byLocation.find(location);
      return found != byLocation.end() && !found->second->terms.empty() ? found->second : nullptr;
    };
    Column* plus = operand(0);
    Column* minus = operand(1);
    if (plus == nullptr || minus == nullptr || plus->domain == minus->domain) continue;
    plus->terms.push_back({0, column.terms[0].from, 1});
    minus->terms.push_back({0, column.terms[0].from, -1});
    moved.differences.push_back(column.terms[0].from);
    moved.others.insert(moved.others.end(), {plus->terms[0].from, minus->terms[0].from});
    column.terms.clear();
  }
  std::erase_if(columns, [](const Column& column) { return column.terms.empty(); });
  return moved;
}

// Each part comes after those whose rows it contains.
std::map<Domain, std::vector<Column>> partsOf(Draft& draft, const Rows& rows,
                                              const PackedMatrix& matrix, bool splits) {
  const Places places = rows.flat();
  const int64_t depth = rows.sizes.back().fixed;
  const Domain whole = draft.domainOf(places);
  std::vector<Column> columns(depth);
  for (size_t i = 0; i < places.size(); ++i) columns[i % depth].places.push_back(places[i]);
  std::map<Domain, size_t> counts;
  for (int64_t k = 0; k < depth; ++k) {
    columns[k].domain = splits ? draft.domainOf(columns[k].places) : whole;
    columns[k].terms = {{0, k, 1}};
    ++counts[columns[k].domain];
  }
  if (counts.size() > 1) {
    std::vector<Column> fewer = columns;
    Distribution moved = distributeDifferences(draft, fewer);
    moved.source = matrix.source;
    moved.transposed = matrix.transposed;
    if (!moved.differences.empty() && moved.roundsAsBefore(matrix.weights)) {
      columns = std::move(fewer);
      draft.program.distributions.push_back(std::move(moved));
    }
  }
  std::map<Domain, std::vector<Column>> parts;
  for (Column& column : columns)
    parts[counts[column.domain] < kFewestShared ? whole : column.domain].push_back(
        std::move(column));
  return parts;
}

}  // namespace

bool Distribution::roundsAsBefore(const at::Tensor& weights) const {
  constexpr double kLargestShare = 1.5;
  const auto normOf = [&](const std::vector<int64_t>& rows) {
    return weights.index_select(transposed ? 1 : 0, at::tensor(rows)).norm().item<double>();
  };
  return normOf(differences) <= kLargestShare * normOf(others);
}

Rows timesWeights(Draft& draft, const Rows& rows, const PackedMatrix& matrix,
                  const std::optional<Rows>& bias, bool splits) {
  require(rows.sizes.back().isFixed(), "it mixes rows, or the steps of a history");
  std::vector<Extent> sizes = rows.sizes;
  const int64_t width = matrix.weights.numel() / rows.sizes.back().fixed;
  sizes.back() = {width};
  const int64_t groups = productOf(sizes).fixed / width;
  // Sums that no later part has taken in yet.
  std::vector<Rows> sums;
  if (bias) sums.push_back(expanded(draft, *bias, sizes));
  const auto parts = partsOf(draft, rows, matrix, splits);
  for (const auto& [domain, columns] : parts) {
    Pack pack{
        .sources = {matrix.source}, .transposed = matrix.transposed, .depth = std::ssize(columns)};
    Places places(groups * pack.depth);
    for (int64_t k = 0; k < pack.depth; ++k) {
      for (int64_t group = 0; group < groups; ++group)
        places[group * pack.depth + k] = columns[k].places[group];
      for (const Pack::Term& term : columns[k].terms)
        pack.terms.push_back({k, term.from, term.sign});
    }
    if (pack.depth == rows.sizes.back().fixed) pack.terms.clear();
    DraftStep step{{.action = Action::Multiply,
                    .domain = domain,
                    .groups = groups,
                    .width = width,
                    .depth = pack.depth,
                    .pack = static_cast<int>(draft.program.packs.size())}};
    draft.read(step, draft.inRuns(places, pack.depth), pack.depth);
    draft.program.packs.push_back(std::move(pack));
    std::erase_if(sums, [&](const Rows& sum) {
      if (step.operands.size() == 3 || !step.domain.contains(draft.domainOf(sum.flat())))
        return false;
      draft.read(step, draft.inRuns(sum.flat(), width), width);
      return true;
    });
    sums.push_back(draft.rowsOf(draft.add(std::move(step), Storage::F32), sizes));
  }
  for (size_t i = 1; i < sums.size(); ++i)
    sums[0] = mapped(draft, Operation::Add, {sums[0], sums[i]});
  return sums[0];
}

Rows timesRows(Draft& draft, Rows left, Rows right) {
  while (left.rank() < right.rank()) left = unsqueezed(left, 0);
  while (right.rank() < left.rank()) right = unsqueezed(right, 0);
  const int64_t last = left.rank() - 1;
  const Extent width = right.sizes[last];
  if (!left.sizes[last].isFixed() || !right.sizes[last - 1].isFixed() || !width.isFixed() ||
      width.fixed < kNarrowProduct) {
    const Rows terms =
        mapped(draft, Operation::Mul, {unsqueezed(left, last + 1), unsqueezed(right, last - 1)});
    return squeezed(reduced(draft, Operation::Add, terms, {last}), last);
  }
  if (!left.sizes[last - 1].isFixed())
    return squeezed(timesRows(draft, unsqueezed(left, last), unsqueezed(right, last - 1)), last);

  // Only the sizes before the last two are broadcast.
  const auto withOuterSizesOf = [&](const Rows& rows, const Rows& other) {
    std::vector<Extent> sizes = other.sizes;
    sizes[last - 1] = sizes[last] = {};
    return expanded(draft, rows, sizes);
  };
  left = withOuterSizesOf(left, right);
  right = withOuterSizesOf(right, left);
  const int64_t depth = left.sizes[last].fixed;
  require(right.sizes[last - 1].fixed == depth, "its sizes differ");
  const int64_t padded = (width.fixed + kPaddedColumns - 1) / kPaddedColumns * kPaddedColumns;
  const Places columns = Rows{{},
                              right.places.index_select(
                                  last, at::arange(padded, c10::kLong).clamp_max(width.fixed - 1))}
                             .flat();
  DraftStep step{{.action = Action::MultiplyWithin,
                  .domain = join(draft.domainOf(left.flat()), draft.domainOf(columns)),
                  .groups = left.places.numel() / depth,
                  .width = width.fixed,
                  .depth = depth,
                  .matrices = std::ssize(columns) / (depth * padded)}};
  draft.read(step, draft.inRuns(left.flat(), depth), depth);
  draft.read(step, draft.inRuns(columns, depth * padded), depth * padded);
  left.sizes[last] = width;
  return draft.rowsOf(draft.add(std::move(step), Storage::F32), left.sizes);
}

}  // namespace recfuse::rows
