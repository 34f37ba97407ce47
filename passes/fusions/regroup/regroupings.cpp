#include "passes/fusions/regroup/regroupings.h"

#include <algorithm>
#include <numeric>

#include "passes/fusions/regroup/column_windows.h"

namespace recfuse {
namespace {

using Result = std::optional<Regrouping>;

bool slicesColumns(const Node* node) {
  const bool splits = isSplit(node) || isOp(node, "aten::chunk");
  if (!splits && !isOp(node, "aten::narrow") && !isOp(node, "aten::slice")) return false;
  return isTensor(node->input(0)) &&
         std::abs(constantInt(node->input(splits ? 2 : 1)).value_or(0)) == 1;
}

bool takesPartInRegrouping(Node* cat, c10::ArrayRef<Value*> pieces) {
  static const Names kFeeders{"aten::expand", "aten::repeat", "aten::tile",
                              "fbgemm::permute_multi_embedding", "fbgemm::regroup_keyed_tensor"};
  const auto feeds = [](Value* piece) {
    if (isOp(piece->node(), "aten::to")) piece = piece->node()->input(0);
    const Node* maker = unpackedFrom(piece) != nullptr ? unpackedFrom(piece) : piece->node();
    return slicesColumns(maker) || isPooledPermute(maker) || kFeeders.contains(nameOf(maker)) ||
           isCat(maker) || canBePooledInPlace(piece);
  };
  const std::function<bool(const Value*, int)> isRegrouped = [&](const Value* value, int steps) {
    return std::ranges::any_of(value->uses(), [&](const jit::Use& use) {
      const Node* user = use.user;
      if (slicesColumns(user) || isPooledPermute(user) || isCat(user) ||
          (kFeeders.contains(nameOf(user)) && !user->kind().is_aten()))
        return true;
      const bool passesOn = isOp(user, "aten::slice") || isOp(user, "aten::to") ||
                            user->kind() == c10::prim::ListConstruct;
      return passesOn && steps > 0 && isRegrouped(user->output(), steps - 1);
    });
  };
  return std::abs(constantInt(cat->input(1)).value_or(0)) == 1 &&
         (std::ranges::any_of(pieces, feeds) || isRegrouped(cat->output(), 2));
}

// The run that a whole window amounts to.
std::optional<ColumnRun> addWindow(Regrouping& regrouping, const ColumnWindow& window) {
  const auto source = regrouping.addSource(window.source);
  if (!source) return std::nullopt;
  regrouping.absorbed.insert(window.through.begin(), window.through.end());
  return ColumnRun{*source, window.column, window.width.value_or(window.source.spec.width)};
}

Regrouping startAt(Node* anchor, std::vector<Value*> results) {
  Regrouping regrouping;
  regrouping.anchor = anchor;
  regrouping.absorbed = {anchor, results[0]->node()};
  if (listElements(anchor->input(0))) regrouping.absorbed.insert(anchor->input(0)->node());
  regrouping.outputs.resize(results.size());
  regrouping.results = std::move(results);
  return regrouping;
}

Result matchCat(Node* cat, Rewriter& rewriter) {
  const auto pieces = listElements(cat->input(0));
  if (!pieces || pieces->empty() || !takesPartInRegrouping(cat, *pieces)) return std::nullopt;
  const auto isMatrix = [&](Value* piece) {
    // With nothing to go by, ids are guessed to be 1-D.
    if (Node* lookup = lookupBehind(piece); lookup != nullptr && isOp(lookup, "aten::embedding"))
      rewriter.facts.assumeRank(lookup->input(1), 1);
    return isColumns(piece, cat->input(1), rewriter.facts);
  };
  if (!std::ranges::all_of(*pieces, isMatrix)) return std::nullopt;
  std::vector<ColumnWindow> windows;
  for (Value* piece : *pieces) windows.push_back(traceColumns(piece, cat, rewriter));
  Regrouping regrouping = startAt(cat, {cat->output()});
  for (const ColumnWindow& window : windows) {
    const auto run = window.width ? addWindow(regrouping, window) : std::nullopt;
    if (run) {
      appendRun(regrouping.outputs[0], *run);
      continue;
    }
    const bool slices = std::ranges::any_of(*pieces, [](Value* piece) {
      return slicesColumns(unpackedFrom(piece) != nullptr ? unpackedFrom(piece) : piece->node());
    });
    if (!slices) return std::nullopt;
    return rewriter.remarks.declined(
        cat, "a cat of slices stays: the width of piece {} is not known (samples may tell)",
        &window - windows.data());
  }
  return regrouping;
}

Result matchPooledPermute(Node* permute, Rewriter& rewriter) {
  Facts& facts = rewriter.facts;
  const auto decline = [&](const char* reason) {
    return rewriter.remarks.declined(permute, "a permute stays: {}", reason);
  };
  auto starts = rewriter.recipes.integersOf(permute->input(1), c10::kLong);
  const auto order = rewriter.recipes.integersOf(permute->input(2), c10::kLong);
  if (!starts || !order) return decline("its offsets and order are not constant int64 tensors");
  const bool duplicates = nameOf(permute).find("duplicate") != std::string_view::npos;
  const int64_t features = std::ssize(*starts) - 1;
  const auto isFeature = [&](int64_t feature) { return feature >= 0 && feature < features; };
  if (order->empty() || (!duplicates && std::ssize(*order) != features) ||
      !std::ranges::all_of(*order, isFeature) || starts->front() != 0 ||
      starts->back() > kMaxPlanValue || !std::ranges::is_sorted(*starts)) {
    return decline("its offsets and order do not fit each other");
  }
  Value* input = permute->input(0);
  const int64_t width = starts->back();
  int64_t resultWidth = 0;
  for (const int64_t feature : *order) resultWidth += (*starts)[feature + 1] - (*starts)[feature];

  ColumnWindow window = traceColumns(input, permute, rewriter);
  Node* user = onlyUser(permute->output());
  const auto pieces = user != nullptr && isSplit(user) && isColumns(input, user->input(2), facts)
                          ? splitWidths(user, {}, facts)
                          : std::nullopt;
  // Another width would make the split raise, or fail the guard.
  const bool splitChecks = pieces && std::reduce(pieces->begin(), pieces->end()) == resultWidth &&
                           std::ranges::count(*order, features - 1) > 0 &&
                           rewriter.aliases.nothingVisibleBetween(permute, user);
  const bool widthHolds =
      window.width || (splitChecks && !duplicates) ||
      (facts.assumeRank(input, 2) && facts.assume(equal(facts.size(input, 1), number(width))));
  if (!widthHolds || !window.require(width, true))
    return decline("its input is not known to have the width of its offsets");
  // FBGEMM hands an empty input back as it is, even if the result should have another width.
  if (resultWidth != width && !facts.assume(greater(facts.size(input, 0), number(0)))) {
    return decline("it changes the width, but not of an empty batch, and the batch may be empty");
  }
  Regrouping regrouping = startAt(permute, {permute->output()});
  const ColumnRun whole = addWindow(regrouping, window).value();
  for (const int64_t feature : *order) {
    appendRun(regrouping.outputs[0], {whole.source, whole.column + (*starts)[feature],
                                      (*starts)[feature + 1] - (*starts)[feature]});
  }
  return regrouping;
}

// A row of `permutes` is source, destination, source column, destination column, width, and a link.
std::optional<ColumnPlan> planOfPermutes(Node* node, Recipes& recipes, size_t sources) {
  constexpr size_t kFields = 6;
  const auto table = recipes.integersOf(node->input(1), c10::kInt);
  const auto widths = constantInts(node->input(4));
  if (!table || !widths || table->size() % kFields != 0) return std::nullopt;
  std::vector<c10::ArrayRef<int64_t>> rows;
  for (size_t i = 0; i < table->size(); i += kFields) rows.emplace_back(table->data() + i, kFields);
  std::ranges::stable_sort(rows, {},
                           [](c10::ArrayRef<int64_t> row) { return std::pair(row[3], row[4]); });
  ColumnPlan plan{std::vector<ColumnSource>(sources), std::vector<ColumnOutput>(widths->size())};
  std::vector<int64_t> filled(widths->size());
  for (const c10::ArrayRef<int64_t> row : rows) {
    const auto source = static_cast<size_t>(row[0]);
    const auto output = static_cast<size_t>(row[1]);
    if (source >= sources || output >= filled.size() || row[2] < 0 || row[4] < 0 ||
        row[3] != filled[output])
      return std::nullopt;
    appendRun(plan.outputs[output], {source, row[2], row[4]});
    filled[output] += row[4];
    plan.sources[source].width = std::max(plan.sources[source].width, row[2] + row[4]);
  }
  return filled == *widths ? std::optional(plan) : std::nullopt;
}

template <class T, class Read>
std::optional<std::vector<std::vector<T>>> nestedConstants(Value* lists, const Read& read) {
  const auto outer = listElements(lists);
  if (!outer) return std::nullopt;
  std::vector<std::vector<T>> result;
  for (Value* list : *outer) {
    const auto inner = listElements(list);
    if (!inner) return std::nullopt;
    std::vector<T>& items = result.emplace_back();
    for (Value* element : *inner) {
      const auto item = read(element);
      if (!item) return std::nullopt;
      items.push_back(*item);
    }
  }
  return result;
}

std::optional<ColumnPlan> planOfKeys(Node* node, Facts& facts) {
  const auto keys = nestedConstants<std::string>(node->input(1), constantString);
  const auto groups = nestedConstants<std::string>(node->input(3), constantString);
  const auto widths =
      keys && groups ? nestedConstants<int64_t>(
                           node->input(2), [&](Value* width) { return facts.settledInt(width); })
                     : std::nullopt;
  if (!keys || !groups || !widths) return std::nullopt;
  try {
    return planForKeys(*keys, *widths, *groups);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

Result matchMultiEmbedding(Node* node, Rewriter& rewriter) {
  Facts& facts = rewriter.facts;
  const auto decline = [&](const char* reason) {
    return rewriter.remarks.declined(node, "no constant plan for a regrouping: {}", reason);
  };
  const auto operands = listElements(node->input(0));
  Node* unpack = onlyUser(node->output());
  if (!operands || operands->empty()) return decline("the number of its inputs is not known");
  Node* planner = keysPlannerOf(node);
  const auto plan = planner != nullptr ? planOfKeys(planner, facts)
                                       : planOfPermutes(node, rewriter.recipes, operands->size());
  if (!plan) return decline("its keys or permutes are not constant, or leave gaps");
  if (plan->outputs.empty() || plan->sources.size() != operands->size() || unpack == nullptr ||
      unpack->kind() != c10::prim::ListUnpack || unpack->outputs().size() != plan->outputs.size()) {
    return decline("its inputs or outputs do not fit its plan");
  }
  Regrouping regrouping = startAt(node, unpack->outputs().vec());
  if (planner != nullptr) regrouping.absorbed.insert(planner);
  // Without this, the op itself must accept and refuse what FBGEMM does, and cannot be composed.
  const auto isMatrix = [&](Value* operand) { return facts.shape(operand).knownRank() == 2; };
  regrouping.fbgemmRules = !std::ranges::all_of(*operands, isMatrix) ||
                           !areUniform(operands->vec(), facts) ||
                           !facts.assumeDtype(operands->front(), kFloatDtypes);
  std::vector<ColumnRun> wholes;
  for (Value* operand : *operands) {
    ColumnWindow window = traceColumns(operand, node, rewriter);
    const auto whole = window.require(plan->sources[wholes.size()].width, false)
                           ? addWindow(regrouping, window)
                           : std::nullopt;
    if (!whole) return decline("an input is narrower than its plan");
    wholes.push_back(*whole);
  }
  for (size_t i = 0; i < plan->outputs.size(); ++i) {
    for (const ColumnRun& run : plan->outputs[i]) {
      appendRun(regrouping.outputs[i],
                {wholes[run.source].source, wholes[run.source].column + run.column, run.width});
    }
  }
  return regrouping;
}

}  // namespace

std::optional<Regrouping> matchRegrouping(Node* node, Rewriter& rewriter) {
  if (isCat(node)) return matchCat(node, rewriter);
  if (isPooledPermute(node)) return matchPooledPermute(node, rewriter);
  const bool multi =
      isOp(node, "fbgemm::permute_multi_embedding") || isOp(node, "fbgemm::regroup_keyed_tensor");
  return multi ? matchMultiEmbedding(node, rewriter) : std::nullopt;
}

Node* keysPlannerOf(Node* node) {
  if (isOp(node, "fbgemm::regroup_keyed_tensor")) return node;
  if (!isOp(node, "fbgemm::permute_multi_embedding")) return nullptr;
  Node* planner = node->input(1)->node();
  const auto onlyFeedsNode = [&](const Value* output) { return onlyUser(output) == node; };
  const bool direct = isOp(planner, "fbgemm::kt_regroup_arguments") &&
                      planner->outputs() == node->inputs().slice(1) &&
                      std::ranges::all_of(planner->outputs(), onlyFeedsNode);
  return direct ? planner : nullptr;
}

bool isColumns(Value* tensor, const Value* dimension, Facts& facts) {
  if (constantInt(dimension) == 1) return facts.shape(tensor).knownRank().value_or(2) == 2;
  return constantInt(dimension) == -1 && facts.assumeRank(tensor, 2);
}

std::optional<std::vector<int64_t>> splitWidths(Node* split, std::optional<int64_t> width,
                                                Facts& facts) {
  if (!isInt(split->input(1))) {
    auto widths = facts.settledInts(split->input(1));
    const auto isWidth = [](int64_t each) { return each >= 0 && each <= kMaxPlanValue; };
    const bool valid = widths && std::ranges::all_of(*widths, isWidth) &&
                       isWidth(std::reduce(widths->begin(), widths->end()));
    return valid ? widths : std::nullopt;
  }
  const int64_t given = constantInt(split->input(1)).value_or(0);
  if (!width || *width == 0 || given <= 0 || given > kMaxPlanValue) return std::nullopt;
  const int64_t step = isSplit(split) ? given : (*width + given - 1) / given;
  std::vector<int64_t> widths;
  for (int64_t left = *width; left > 0; left -= step) widths.push_back(std::min(step, left));
  return widths;
}

Node* lookupBehind(Value* value) {
  if (isOp(value->node(), "aten::to")) value = value->node()->input(0);
  const bool looksUp =
      isOp(value->node(), "aten::embedding_bag") || isOp(value->node(), "aten::embedding");
  return looksUp && value->offset() == 0 ? value->node() : nullptr;
}

bool canBePooledInPlace(Value* value) {
  return lookupBehind(value) != nullptr ||
         (isTableBatchedLookup(value->node()) && onlyUser(value) != nullptr);
}

bool areUniform(const std::vector<Value*>& tensors, Facts& facts) {
  return std::ranges::all_of(tensors, [&](Value* tensor) {
    return facts.haveSameDtype(tensor, tensors[0]) &&
           facts.assume(equal(facts.size(tensor, 0), facts.size(tensors[0], 0)));
  });
}

}  // namespace recfuse
