#include "passes/fusions/jagged/features.h"

#include <algorithm>

#include "passes/analysis/writes.h"

namespace recfuse {

bool isMultiple(const LinearSum& bound, const LinearSum& batch, int64_t count, const Facts& facts) {
  if (bound == batch * count) return true;
  if (bound.terms.empty()) return false;
  const LinearSum other{.terms = {{bound.terms[0].first, 1}}};
  return bound == other * count && facts.decide(equal(other, batch)) == true;
}

bool FeatureTracer::isUnchanged(Value* tensor) {
  const Aliases& aliases = rewriter_.aliases;
  return std::ranges::all_of(aliases.writersOf(tensor), [&](Node* writer) {
    if (writer == reader_ || writer->isAfter(reader_)) return true;
    if (!hasTrait(writer, kRepairs)) return false;
    return !mayRepair(writer, tensor, aliases, rewriter_.facts) || findsNothing(writer);
  });
}

bool FeatureTracer::findsNothing(Node* check) {
  constexpr int64_t kLastMode = 2;
  if (harmless_.contains(check)) return true;
  if (!isOp(check, "fbgemm::bounds_check_indices") || isGiven(argument(check, "B_offsets")) ||
      isGiven(argument(check, "weights")) || check->owningBlock() != reader_->owningBlock())
    return false;
  const Value* given = argument(check, "rows_per_table");
  const auto rows = rewriter_.recipes.integersOf(given, c10::kLong);
  const auto mode = constantInt(argument(check, "bounds_check_mode"));
  if (!rows || constantTensor(given)->dim() != 1 || mode < 0 || mode > kLastMode) return false;
  Node* reader = std::exchange(reader_, check);
  const bool hadCast = sawCast;
  const auto features = featuresOf(argument(check, "indices"), argument(check, "offsets"));
  reader_ = reader;
  sawCast = hadCast;
  if (features.empty() || features.size() != rows->size()) return false;
  for (size_t i = 0; i < features.size(); ++i) {
    if (!assumeInTable(features[i], (*rows)[i])) return false;
  }
  harmless_.insert(check);
  return true;
}

bool FeatureTracer::assumeInTable(const Feature& feature, int64_t rows) {
  Facts& facts = rewriter_.facts;
  const LinearSum span =
      facts.assumptions().measure(Measure::Kind::Span, *facts.partOf(feature.ids.given));
  return facts.assume(atLeast(number(std::min<int64_t>(rows, INT32_MAX)), span));
}

bool FeatureTracer::addsUpTo(const FeaturePart& lengths, Value* items) {
  Facts& facts = rewriter_.facts;
  const LinearSum total =
      facts.assumptions().measure(Measure::Kind::Total, *facts.partOf(lengths.given));
  const LinearSum copies = lengths.copies != nullptr ? facts.integer(lengths.copies) : number(1);
  return facts.assume(equal(facts.product(total, copies), countOf(items)));
}

std::optional<FeaturePart> FeatureTracer::partOf(Value* tensor) {
  Facts& facts = rewriter_.facts;
  FeaturePart part{tensor, tensor};
  Node* tile = tensor->node();
  if (isOp(tile, "aten::tile") || isOp(tile, "aten::repeat")) {
    const auto counts = listElements(tile->input(1));
    if (!counts || counts->size() != 1 ||
        !facts.assume(greater(facts.integer(counts->front()), number(0))))
      return std::nullopt;
    part = {tensor, tile->input(0), counts->front()};
    traced.push_back(tile);
  }
  const auto dtype = facts.partOf(part.given) ? facts.settledDtype(part.given) : std::nullopt;
  const bool fits = (dtype == c10::kInt || dtype == c10::kLong) &&
                    facts.assumeRank(part.given, 1) && facts.isOnModelDevice(part.given) &&
                    isUnchanged(part.given);
  return fits ? std::optional(part) : std::nullopt;
}

// The guard keeps all elements within 32 bits, so no such cast changes one.
Value* FeatureTracer::beforeCasts(Value* tensor) {
  Facts& facts = rewriter_.facts;
  while (facts.castTarget(tensor->node()) != nullptr && isUnchanged(tensor)) {
    const auto dtype = facts.settledDtype(tensor);
    if (dtype != c10::kInt && dtype != c10::kLong &&
        !facts.tentatively([&] { return facts.assumeDtype(tensor, kIndexDtypes); }))
      break;
    sawCast = true;
    tensor = traced.emplace_back(tensor->node())->input(0);
  }
  return tensor;
}

bool FeatureTracer::areEven(const std::vector<FeaturePart>& parts) {
  const LinearSum batch = countOf(parts[0].tensor);
  return rewriter_.facts.assume(greater(batch, number(0))) &&
         std::ranges::all_of(parts, [&](const FeaturePart& part) {
           return rewriter_.facts.assume(equal(countOf(part.tensor), batch));
         });
}

std::optional<FeatureTracer::Joined> FeatureTracer::traceView(Node* view) {
  const auto sizes = listElements(view->input(1));
  auto joined = sizes && !sizes->empty() ? trace(view->input(0)) : std::nullopt;
  if (!joined) return std::nullopt;
  joined->isMatrix = sizes->size() == 2;
  const bool takesRest = constantInt(sizes->back()) == -1;
  if (!joined->isMatrix) return sizes->size() == 1 && takesRest ? joined : std::nullopt;
  Facts& facts = rewriter_.facts;
  const bool fits =
      facts.knownInt(sizes->front()) == std::ssize(joined->parts) && areEven(joined->parts) &&
      (takesRest ||
       facts.assume(equal(facts.integer(sizes->back()), countOf(joined->parts[0].tensor))));
  return fits ? joined : std::nullopt;
}

std::optional<FeatureTracer::Joined> FeatureTracer::traceSlice(Node* slice) {
  if (!isTensor(slice->input(0)) || constantInt(slice->input(1)) != 0 ||
      constantInt(slice->input(4)) != 1 || !isInt(slice->input(2)) || !isInt(slice->input(3)))
    return std::nullopt;
  const auto joined = trace(slice->input(0));
  if (!joined || joined->isMatrix) return std::nullopt;
  const std::vector<FeaturePart>& parts = joined->parts;
  const auto partAt = [&](Value* given) -> std::optional<int64_t> {
    const LinearSum bound = rewriter_.facts.integer(given);
    LinearSum start = number(0);
    for (int64_t i = 0; i <= std::ssize(parts); ++i) {
      // Lengths are cut at multiples of the batch.
      if (bound == start ||
          (isMultiple(bound, countOf(parts[0].tensor), i, rewriter_.facts) && areEven(parts)))
        return i;
      if (i < std::ssize(parts)) start = start + countOf(parts[i].tensor);
    }
    return std::nullopt;
  };
  const auto first = partAt(slice->input(2));
  const auto end = partAt(slice->input(3));
  if (!first || !end || *first >= *end) return std::nullopt;
  return Joined{{parts.begin() + *first, parts.begin() + *end}};
}

std::optional<FeatureTracer::Joined> FeatureTracer::traceMaker(Value* tensor) {
  Node* maker = tensor->node();
  if (isOp(maker, "aten::view") || isOp(maker, "aten::reshape")) return traceView(maker);
  if (isOp(maker, "aten::slice")) return traceSlice(maker);
  Joined all;
  if (isJaggedPermute(maker) && tensor->offset() < 2) {
    all.isMatrix = tensor->offset() == 0;
    for (const Feature& feature : permutedBy(maker))
      all.parts.push_back(all.isMatrix ? feature.lengths : feature.ids);
  } else if (isCat(maker) &&
             (constantInt(maker->input(1)) == 0 || constantInt(maker->input(1)) == -1)) {
    for (Value* piece : listElements(maker->input(0)).value_or(c10::ArrayRef<Value*>())) {
      const auto own = trace(piece);
      if (!own || own->isMatrix) return std::nullopt;
      all.parts.insert(all.parts.end(), own->parts.begin(), own->parts.end());
    }
  }
  return all.parts.empty() ? std::nullopt : std::optional(all);
}

std::optional<FeatureTracer::Joined> FeatureTracer::trace(Value* tensor) {
  tensor = beforeCasts(tensor);
  if (!isTensor(tensor) || !isUnchanged(tensor)) return std::nullopt;
  if (auto joined = traceMaker(tensor)) {
    traced.push_back(tensor->node());
    return joined;
  }
  const auto part = partOf(tensor);
  return part ? std::optional(Joined{{*part}}) : std::nullopt;
}

std::vector<Feature> FeatureTracer::paired(const std::optional<Joined>& ids,
                                           const std::optional<Joined>& lengths) {
  if (!ids || !lengths || ids->isMatrix || ids->parts.size() != lengths->parts.size() ||
      !areEven(lengths->parts))
    return {};
  Facts& facts = rewriter_.facts;
  std::vector<Feature> features;
  LinearSum all = number(0);
  for (const FeaturePart& own : ids->parts) {
    const FeaturePart& counts = lengths->parts[features.size()];
    if (own.copies != counts.copies || !addsUpTo({counts.given, counts.given}, own.given))
      return {};
    features.push_back({own, counts});
    all = all + countOf(own.tensor);
  }
  return facts.assume(greater(number(INT32_MAX), all)) ? features : std::vector<Feature>();
}

std::vector<Feature> FeatureTracer::featuresOf(Value* ids, Value* offsets) {
  Facts& facts = rewriter_.facts;
  Value* ends = beforeCasts(offsets);
  if (!isOp(ends->node(), "fbgemm::asynchronous_complete_cumsum") || !isUnchanged(ends)) return {};
  const auto lengths = trace(traced.emplace_back(ends->node())->input(0));
  if (!lengths || lengths->isMatrix || !facts.haveSameDtype(ids, offsets)) return {};
  return paired(trace(ids), lengths);
}

std::vector<Feature> FeatureTracer::permutedBy(Node* permute) {
  const auto order = rewriter_.recipes.integersOf(permute->input(0), c10::kInt);
  if (isOp(permute, "fbgemm::permute_1D_sparse_data") || !order || order->empty() ||
      constantTensor(permute->input(0))->dim() != 1 || !isNone(permute->input(3)))
    return {};
  const auto lengths = trace(permute->input(1));
  if (!lengths || !lengths->isMatrix) return {};
  const std::vector<Feature> all = paired(trace(permute->input(2)), lengths);
  std::vector<Feature> features;
  LinearSum count = number(0);
  for (const int64_t from : *order) {
    if (from < 0 || from >= std::ssize(all)) return {};
    count = count + countOf(features.emplace_back(all[from]).ids.tensor);
  }
  Facts& facts = rewriter_.facts;
  Value* hint = permute->input(4);
  const bool fits =
      isNone(hint) || (isInt(hint) && facts.assume(equal(facts.integer(hint), count)));
  return fits ? features : std::vector<Feature>();
}

bool FeatureTracer::countsElementsOf(Value* list, c10::ArrayRef<Value*> tensors) {
  Facts& facts = rewriter_.facts;
  if (const auto items = listElements(list)) {
    Node* whole = items->empty() ? nullptr : unpackedFrom(items->front());
    if (whole == nullptr || !std::ranges::equal(*items, items->front()->node()->outputs()))
      return std::ranges::equal(*items, tensors, [&](Value* item, Value* tensor) {
        return facts.integer(item) == countOf(tensor);
      });
    list = traced.emplace_back(items->front()->node())->input();
  }
  // lengths.view(features, -1).sum(1).tolist()
  Node* toList = list->node();
  const auto onlyLooks = [](const jit::Use& use) { return onlyReads(use.user, use.offset); };
  if (toList->kind() != c10::prim::tolist || *list->type() != *c10::ListType::ofInts() ||
      !std::ranges::all_of(list->uses(), onlyLooks))
    return false;
  Value* totals = beforeCasts(traced.emplace_back(toList)->input(0));
  Node* sum = traced.emplace_back(totals->node());
  const auto along = isOp(sum, "aten::sum") && sum->inputs().size() == 4
                         ? constantInts(sum->input(1))
                         : std::nullopt;
  if ((along != std::vector<int64_t>{1} && along != std::vector<int64_t>{-1}) ||
      constantBool(sum->input(2)) != false || !isNone(sum->input(3)))
    return false;
  // The list may be made after the lookup.
  Node* reader = std::exchange(reader_, toList->isAfter(reader_) ? toList : reader_);
  const auto lengths =
      isUnchanged(totals) && isUnchanged(toList->input(0)) ? trace(sum->input(0)) : std::nullopt;
  reader_ = reader;
  return lengths && lengths->isMatrix &&
         std::ranges::equal(lengths->parts, tensors, [&](const FeaturePart& part, Value* tensor) {
           return addsUpTo(part, tensor) &&
                  facts.assume(greater(number(INT32_MAX), countOf(tensor)));
         });
}

}  // namespace recfuse
