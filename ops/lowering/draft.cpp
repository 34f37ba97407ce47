#include "ops/lowering/draft.h"

#include <ATen/ops/tensor.h>

#include <numeric>
#include <set>

namespace recfuse::rows {

Places Rows::flat() const {
  require(places.numel() <= kMaxRowElements, "a row has too many elements");
  const at::Tensor dense = places.contiguous();
  return {dense.const_data_ptr<Place>(), dense.const_data_ptr<Place>() + dense.numel()};
}

Domain Rows::domain() const {
  const Extent all = productOf(sizes);
  return {all.batch, all.axis};
}

Rows rowsAt(std::vector<Extent> sizes, const Places& places) {
  const auto fixed = c10::fmap(sizes, [](const Extent& size) { return size.fixed; });
  return {std::move(sizes), at::tensor(places).view(fixed)};
}

Extent productOf(std::span<const Extent> sizes) {
  Extent all;
  for (const Extent& size : sizes) {
    require(!(all.batch && size.batch), "it mixes the rows of the batch");
    require(all.axis == kNoAxis || size.axis == kNoAxis, "it mixes the steps of a history");
    require(size.fixed > 0, "a tensor is empty");
    require(size.fixed <= kMaxRowElements / all.fixed, "a row has too many elements");
    all = {all.fixed * size.fixed, all.batch || size.batch, std::max(all.axis, size.axis)};
  }
  return all;
}

Domain join(Domain a, Domain b) {
  require(!a.hasSteps() || !b.hasSteps() || a.axis == b.axis, "it mixes two histories");
  return {a.batch || b.batch, std::max(a.axis, b.axis)};
}

int Draft::addRegister(const Register& own) {
  require(own.width > 0, "a tensor is empty");
  require(own.width <= kMaxRowElements, "a row has too many elements");
  registers.push_back({own});
  return static_cast<int>(registers.size()) - 1;
}

Places Draft::placesOf(int registerId) const {
  Places places(registers[registerId].width);
  std::iota(places.begin(), places.end(), Place{registerId} << 32);
  return places;
}

Rows Draft::literal(const at::Tensor& values) {
  const Storage storage = values.scalar_type() == c10::kFloat ? Storage::F32 : Storage::I64;
  const int id = addRegister(
      {Register::Home::Literal, storage, {}, values.numel(), std::ssize(program.literals)});
  program.literals.push_back(values.clone(c10::MemoryFormat::Contiguous));
  return rowsOf(id, c10::fmap(values.sizes(), [](int64_t size) { return Extent{size}; }));
}

Location Draft::locate(Place place) const {
  Location location{registerOf(place), place & UINT32_MAX};
  for (; registers[location.root].parent >= 0; location.root = registers[location.root].parent)
    location.column += registers[location.root].column;
  return location;
}

Domain Draft::domainOf(const Places& places) const {
  Domain domain;
  for (const Place place : places) domain = join(domain, registers[registerOf(place)].domain);
  return domain;
}

Storage Draft::storageOf(const Rows& rows) const {
  return registers[registerOf(*rows.places.const_data_ptr<Place>())].storage;
}

bool Draft::areRuns(const Places& places, int64_t width) const {
  const int root = locate(places[0]).root;
  Location before{};
  for (size_t i = 0; i < places.size(); ++i) {
    const Location here = locate(places[i]);
    if (here.root != root || (i % width != 0 && here.column != before.column + 1)) return false;
    before = here;
  }
  return true;
}

std::vector<std::span<const Place>> Draft::segmentsOf(const Places& places) const {
  std::vector<std::span<const Place>> segments;
  for (size_t start = 0, end = 0; start < places.size(); start = end) {
    const int root = locate(places[start]).root;
    while (end < places.size() && locate(places[end]).root == root) ++end;
    segments.emplace_back(places.data() + start, end - start);
  }
  return segments;
}

Places Draft::unite(const Places& places) {
  if (areRuns(places, 1)) return places;
  std::map<int, size_t> firstUse;
  std::map<std::pair<size_t, int64_t>, Place> ordered;
  for (const Place place : places) {
    const auto [root, column] = locate(place);
    ordered.try_emplace({firstUse.try_emplace(root, firstUse.size()).first->second, column}, place);
  }
  Places distinct;
  for (const auto& each : ordered) distinct.push_back(each.second);
  const Places united = adjoin(distinct);
  std::unordered_map<Place, Place> moved;
  for (size_t i = 0; i < distinct.size(); ++i) moved[distinct[i]] = united[i];
  return c10::fmap(places, [&](Place place) { return moved[place]; });
}

Places Draft::adjoin(const Places& places, std::optional<Domain> domain) {
  const Domain own = domainOf(places);
  const Domain wanted = domain.value_or(own);
  if (own == wanted && areRuns(places, std::ssize(places))) return places;
  Places& known = adjoined_[{wanted, places}];
  if (known.empty()) {
    const Storage storage = registers[registerOf(places[0])].storage;
    known = fill(addRegister({Register::Home::Arena, storage, wanted, std::ssize(places)}), places);
  }
  return known;
}

Places Draft::inRuns(const Places& places, int64_t width) {
  const Places united = std::ssize(places) > width ? unite(places) : places;
  return areRuns(united, width) ? united : adjoin(united);
}

Places Draft::fill(int registerId, const Places& places) {
  std::set<int> roots;
  const auto pieces = segmentsOf(places);
  for (const auto piece : pieces) roots.insert(locate(piece[0]).root);
  // Registers that take turns would each need many small copies.
  const Places source = pieces.size() > 2 * roots.size() ? unite(places) : places;
  const Register target = registers[registerId];
  Places filled;
  for (const auto segment : segmentsOf(source)) {
    Places own(segment.begin(), segment.end());
    int part = locate(own[0]).root;
    TORCH_INTERNAL_ASSERT(registers[part].storage == target.storage);
    const bool moves = part != registerId && registers[part].home == Register::Home::Arena &&
                       registers[part].domain == target.domain &&
                       registers[part].width == std::ssize(own) && areRuns(own, std::ssize(own));
    if (!moves) {
      DraftStep copy{{.domain = target.domain}};
      read(copy, own, 1);
      own = placesOf(part = addCopy(std::move(copy)));
    }
    registers[part].parent = registerId;
    registers[part].column = std::ssize(filled);
    filled.insert(filled.end(), own.begin(), own.end());
  }
  return filled;
}

void Draft::read(DraftStep& step, const Places& places, int64_t width, bool splat) const {
  Reference reference{.registerId = registerOf(places[0]), .splat = splat};
  const int64_t origin = locate(Place{reference.registerId} << 32).column;
  for (size_t i = 0; i < places.size(); i += width)
    reference.offsets.push_back(static_cast<int32_t>(locate(places[i]).column - origin));
  std::set<int> reads;
  for (const Place place : places) reads.insert(registerOf(place));
  step.operands.push_back(std::move(reference));
  step.reads.emplace_back(reads.begin(), reads.end());
}

int Draft::add(DraftStep step, Storage storage, std::optional<Domain> domain) {
  const int64_t width = step.lengths.empty()
                            ? step.groups * step.width
                            : std::accumulate(step.lengths.begin(), step.lengths.end(), int64_t{0});
  step.result = addRegister({Register::Home::Arena, storage, domain.value_or(step.domain), width});
  registers.back().writer = static_cast<int>(steps.size());
  steps.push_back(std::move(step));
  return steps.back().result;
}

int Draft::addCopy(DraftStep step) {
  std::vector<int32_t>& offsets = step.operands[0].offsets;
  const Storage storage = registers[step.operands[0].registerId].storage;
  step.action = storage == Storage::F32 ? Action::Copy : Action::Convert;
  std::vector<int32_t> starts;
  std::vector<int32_t> lengths;
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (i == 0 || offsets[i] != offsets[i - 1] + 1) {
      starts.push_back(offsets[i]);
      lengths.push_back(0);
    }
    ++lengths.back();
  }
  if (step.action == Action::Copy && starts.size() * 3 <= offsets.size()) {
    offsets = std::move(starts);
    step.lengths = std::move(lengths);
  }
  step.groups = std::ssize(offsets);
  return add(std::move(step), storage);
}

int Draft::addAxis(int64_t size, bool fixed) {
  require(size > 0 && size <= kMaxRowElements, "a history is empty or too long");
  program.axes.push_back(fixed ? size : 0);
  axisSizes_.push_back(size);
  return mergedInto_.emplace_back(static_cast<int>(mergedInto_.size()));
}

void Draft::fixAxis(int axis, int64_t size) {
  require(axisSizes_[axis] == size, "its sizes differ");
  program.axes[axis] = size;
}

void Draft::mergeAxes(int a, int b) {
  if (a == b) return;
  require(axisSizes_[a] == axisSizes_[b], "it mixes two histories");
  program.axes[a] = std::max(program.axes[a], std::exchange(program.axes[b], 1));
  const auto rename = [&](int& axis) { axis = axis == b ? a : axis; };
  std::ranges::for_each(mergedInto_, rename);
  for (DraftStep& step : steps) rename(step.domain.axis);
  for (DraftRegister& own : registers) {
    rename(own.domain.axis);
    if (own.home == Register::Home::Size && own.index == b) own.index = a;
  }
  for (ExpectedNumber& number : program.numbers) {
    if (number.size) rename(number.size->axis);
  }
}

Extent Draft::current(Extent extent) const {
  if (extent.axis != kNoAxis) extent.axis = mergedInto_[extent.axis];
  return extent;
}

}  // namespace recfuse::rows
