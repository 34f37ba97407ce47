// Before:  ids, lengths = permute_2D_sparse_data(cat(vs), cat(ls));  bounds_check_indices(...)
//          a, b = int_nbit_lookup(tables, ids, cumsum(lengths)).split(lengths.sum(1).tolist())
//          c = int_nbit_lookup(tables, cat([tile(user), item]), cumsum(cat([tile(l), m])))
// After:   a = recfuse::table_rows(table of a, vs[i]);  b = ...   # a row program reads through it
//          c = cat([tile(int_nbit_lookup(user, l)), int_nbit_lookup(item, m)], 1)
//          A permute that is only cut up again becomes a cat of the features that it picks, and
//          a cat that is split by the sums of lengths is split by the sizes of its pieces.
// When:    the model is on the CPU, and the features are tensors of the request that nothing
//          changes (features.cpp). The guard checks their lengths and ids, so the general path has
//          the requests that FBGEMM would repair or refuse.
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "passes/fusions/fusions.h"
#include "passes/fusions/jagged/features.h"
#include "passes/fusions/quantized/table_layout.h"

namespace recfuse {
namespace {

Value* joinedAt(const Builder& here, const std::vector<Feature>& features,
                FeaturePart Feature::* part, Value* FeaturePart::* tensor) {
  const auto pieces = c10::fmap(features, [&](const Feature& each) { return each.*part.*tensor; });
  return here.op("aten::cat", {here.tensors(pieces), here.constant(0)}, c10::TensorType::get());
}

class LookupExposer {
 public:
  LookupExposer(Rewriter& rewriter, Node* lookup)
      : rewriter_(rewriter), lookup_(lookup), here_(lookup), tracer_(rewriter, lookup) {}

  bool run() {
    if (isGiven(argument(lookup_, "indice_weights")) || !readTables()) return false;
    Value* ids = argument(lookup_, "indices");
    features_ = tracer_.featuresOf(ids, argument(lookup_, "offsets"));
    if (features_.size() != batch_.features.size()) return false;
    for (size_t i = 0; i < features_.size(); ++i) {
      if (!tracer_.assumeInTable(features_[i], rowsOf(batch_.features[i]))) return false;
    }
    std::vector<Node*> checks;
    for (const jit::Use& use : ids->uses()) {
      if (hasTrait(use.user, kRepairs) && use.user->isBefore(lookup_) &&
          !rewriter_.isRetired(use.user) && !tracer_.findsNothing(checks.emplace_back(use.user)))
        return false;
    }
    if (!(batch_.pooling == Pooling::None ? exposeSequences() : exposeUser())) return false;
    for (Node* check : checks) {
      if (constantInt(argument(check, "bounds_check_mode")) == kCheckCountsRepairs)
        Builder(check).node("recfuse::clear_warning", argument(check, "warning"), {});
    }
    rewriter_.retire(checks);
    rewriter_.retire(tracer_.traced);
    rewriter_.retire(lookup_);
    return true;
  }

 private:
  bool readTables() {
    try {
      bytes_ = constantTensor(readTableLayout(lookup_, rewriter_.recipes, batch_)).value_or(bytes_);
    } catch (const UnknownLayout&) {
      return false;
    }
    return bytes_.defined() && bytes_.scalar_type() == c10::kByte && bytes_.dim() == 1 &&
           bytes_.is_contiguous();
  }

  // To FBGEMM, a table ends where the next begins.
  int64_t rowsOf(const QuantizedFeature& table) const {
    int64_t end = bytes_.numel();
    for (const QuantizedFeature& other : batch_.features) {
      if (other.start > table.start) end = std::min(end, other.start);
    }
    return (end - table.start) / batch_.rowBytes(table);
  }

  std::optional<at::Tensor> matrixOf(const QuantizedFeature& table) const {
    const std::vector sizes{rowsOf(table), batch_.rowBytes(table)};
    const auto own =
        rewriter_.recipes.compute("aten::narrow", {bytes_, 0, table.start, sizes[0] * sizes[1]});
    return own ? rewriter_.recipes.compute("aten::view", {*own, sizes}) : std::nullopt;
  }

  // The values that hold the rows of each feature, if the model keeps them apart.
  c10::ArrayRef<Value*> findSequences() {
    if (features_.size() == 1) return lookup_->outputs();
    Node* split = onlyUser(lookup_->output());
    Node* unpack = split != nullptr && isSplit(split) ? onlyUser(split->output()) : nullptr;
    if (unpack == nullptr || unpack->kind() != c10::prim::ListUnpack ||
        unpack->outputs().size() != features_.size() || constantInt(split->input(2)) != 0 ||
        rewriter_.aliases.layoutIsRead(lookup_->output()) ||
        !tracer_.countsElementsOf(split->input(1), c10::fmap(features_, [](const Feature& each) {
                                    return each.ids.tensor;
                                  })))
      return {};
    tracer_.traced.insert(tracer_.traced.end(), {split, unpack});
    return unpack->outputs();
  }

  bool exposeSequences() {
    const PassSettings& settings = rewriter_.settings;
    if (batch_.dtype != c10::kFloat || !settings.fusesDense || !settings.fusesLookups) return false;
    const c10::ArrayRef<Value*> sequences = findSequences();
    if (sequences.empty()) return false;
    std::vector<at::Tensor> matrices;
    for (const QuantizedFeature& table : batch_.features) {
      const auto matrix = rowsOf(table) > 0 ? matrixOf(table) : std::nullopt;
      if (!matrix) return false;
      matrices.push_back(*matrix);
    }
    for (size_t i = 0; i < sequences.size(); ++i) {
      if (!sequences[i]->hasUses()) continue;
      const QuantizedFeature& table = batch_.features[i];
      rewriter_.replace(
          sequences[i],
          here_.op("recfuse::table_rows",
                   {here_.constant(matrices[i]), features_[i].ids.tensor,
                    here_.constant(table.width), here_.constant(fbgemmNumberOf(table.rowType))},
                   c10::TensorType::get()));
    }
    rewriter_.remarks.applied(lookup_, "each of {} quantized sequences reads its own table",
                              sequences.size());
    return true;
  }

  // The lookup of the features that are tiled, or of the others. Returns the columns of each.
  c10::ArrayRef<Value*> lookUp(Value* copies) {
    std::vector<Feature> features;
    std::vector<int64_t> starts;
    std::vector<int64_t> types;
    std::vector<int64_t> widths;
    std::vector<int64_t> columns{0};
    for (size_t i = 0; i < features_.size(); ++i) {
      if (features_[i].ids.copies != copies) continue;
      features.push_back(features_[i]);
      starts.push_back(batch_.features[i].start);
      types.push_back(fbgemmNumberOf(batch_.features[i].rowType));
      columns.push_back(columns.back() + widths.emplace_back(batch_.features[i].width));
    }
    if (features.empty()) return {};
    const TypePtr tensor = c10::TensorType::get();
    const auto numbers = [&](const std::vector<int64_t>& all, c10::ScalarType dtype) {
      return here_.constant(at::tensor(all, c10::kLong).to(dtype));
    };
    Value* ids = joinedAt(here_, features, &Feature::ids, &FeaturePart::given);
    Value* offsets =
        here_.op("fbgemm::asynchronous_complete_cumsum",
                 joinedAt(here_, features, &Feature::lengths, &FeaturePart::given), tensor);
    Value* no = here_.constant(false);
    offsets = here_.op(
        "aten::to",
        {offsets, here_.constant(static_cast<int64_t>(idDtype_)), no, no, here_.constant(IValue())},
        tensor);
    const int64_t place =
        constantTensor(argument(lookup_, "weights_placements"))->min().item<int64_t>();
    std::vector<Value*> inputs = lookup_->inputs().vec();
    for (const auto& [name, value] :
         {std::pair("weights_placements", numbers(std::vector(starts.size(), place), c10::kInt)),
          {"weights_offsets", numbers(starts, c10::kLong)},
          {"weights_tys", numbers(types, c10::kByte)},
          {"D_offsets", numbers(columns, c10::kInt)},
          {"total_D", here_.constant(columns.back())},
          {"indices", ids},
          {"offsets", offsets}})
      inputs[*lookup_->schema().argumentIndexWithName(name)] = value;
    Value* rows = here_.op(nameOf(lookup_), inputs, tensor);
    if (copies != nullptr) {
      rows = here_.op("aten::tile",
                      {rows, here_.list(c10::IntType::get(), {copies, here_.constant(1)})}, tensor);
    }
    Value* pieces = here_.op("aten::split", {rows, here_.integers(widths), here_.constant(1)},
                             c10::ListType::ofTensors());
    return here_.node("prim::ListUnpack", pieces, std::vector(widths.size(), tensor))->outputs();
  }

  bool exposeUser() {
    const auto isTiled = [](const Feature& feature) { return feature.ids.copies != nullptr; };
    const auto first = std::ranges::find_if(features_, isTiled);
    if (first == features_.end() || !rewriter_.settings.computesOnce) return false;
    Value* copies = first->ids.copies;
    Facts& facts = rewriter_.facts;
    idDtype_ = *facts.knownDtype(first->ids.given);
    // FBGEMM adds up a lone column in another order.
    for (size_t i = 0; i < features_.size(); ++i) {
      const Feature& feature = features_[i];
      if ((isTiled(feature) && feature.ids.copies != copies) || batch_.features[i].width == 1 ||
          facts.knownDtype(feature.ids.given) != idDtype_)
        return false;
    }
    std::array groups{lookUp(nullptr), lookUp(copies)};
    const auto pieces = c10::fmap(features_, [&](const Feature& feature) {
      c10::ArrayRef<Value*>& group = groups[isTiled(feature) ? 1 : 0];
      return std::exchange(group, group.slice(1)).front();
    });
    rewriter_.replace(
        lookup_->output(),
        here_.op("aten::cat", {here_.tensors(pieces), here_.constant(1)}, c10::TensorType::get()));
    rewriter_.remarks.applied(lookup_, "{} tiled features of a quantized lookup are looked up once",
                              std::ranges::count_if(features_, isTiled));
    return true;
  }

  Rewriter& rewriter_;
  Node* lookup_;
  Builder here_;
  FeatureTracer tracer_;
  TableBatch batch_;
  at::Tensor bytes_;
  std::vector<Feature> features_;
  c10::ScalarType idDtype_ = c10::kLong;
};

bool exposePermuted(Node* permute, Rewriter& rewriter) {
  const auto cuts = [](const jit::Use& use) {
    return isSplit(use.user) || isOp(use.user, "aten::slice");
  };
  if (!std::ranges::all_of(permute->output(1)->uses(), cuts) || permute->output(2)->hasUses() ||
      rewriter.aliases.isReshaped(permute->output(0)))
    return false;
  FeatureTracer tracer(rewriter, permute);
  const std::vector<Feature> features = tracer.permutedBy(permute);
  const auto keepsDtypes = [&](const Feature& feature) {
    return rewriter.facts.haveSameDtype(feature.lengths.tensor, permute->input(1)) &&
           rewriter.facts.haveSameDtype(feature.ids.tensor, permute->input(2));
  };
  if (features.empty() || tracer.sawCast || !std::ranges::all_of(features, keepsDtypes))
    return false;
  const Builder here(permute);
  Value* lengths = joinedAt(here, features, &Feature::lengths, &FeaturePart::tensor);
  Value* matrix = permute->output(0);
  for (const jit::Use& use : std::vector(matrix->uses())) {
    if (!isOp(use.user, "aten::view") ||
        constantInts(use.user->input(1)) != std::vector<int64_t>{-1})
      continue;
    rewriter.replace(use.user->output(), lengths);
    rewriter.retire(use.user);
  }
  Value* rows =
      here.op("aten::view", {lengths, here.integers({std::ssize(features), -1})}, matrix->type());
  rewriter.replace(matrix, rows);
  Value* ids = joinedAt(here, features, &Feature::ids, &FeaturePart::tensor);
  rewriter.replace(permute->output(1), ids);
  rewriter.remarks.applied(permute, "a permute became a cat of {} features", features.size());
  rewriter.retire(tracer.traced);
  rewriter.facts.forgetShapes();
  rewriter.retire({permute, rows->node(), ids->node(), lengths->node()});
  return true;
}

bool exposeSplit(Node* split, Rewriter& rewriter) {
  Node* cat = split->input(0)->node();
  const auto pieces = isCat(cat) ? listElements(cat->input(0)) : std::nullopt;
  Value* sizes = split->input(1);
  const auto items = listElements(sizes);
  const Node* source = items && !items->empty() ? unpackedFrom(items->front()) : sizes->node();
  FeatureTracer tracer(rewriter, split);
  if (!pieces || source == nullptr || source->kind() != c10::prim::tolist ||
      !tracer.countsElementsOf(sizes, *pieces))
    return false;
  const Builder here(cat);
  const auto counts = c10::fmap(
      *pieces, [&](Value* piece) { return here.op("aten::numel", piece, c10::IntType::get()); });
  split->replaceInput(1, here.list(c10::IntType::get(), counts));
  rewriter.remarks.applied(split, "a split by the sums of {} lengths is one by sizes",
                           counts.size());
  rewriter.retire(tracer.traced);
  return true;
}

bool mayExpose(Node* node, Rewriter& rewriter) {
  return rewriter.settings.makesRowPrograms() && node->owningBlock() == rewriter.graph.block() &&
         rewriter.facts.assumptions().assumeDevice() == DeviceRule::Cpu;
}

}  // namespace

void exposeFeatures(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    return isTableBatchedLookup(node) && mayExpose(node, rewriter) &&
           LookupExposer(rewriter, node).run();
  });
}

void exposeSplitFeatures(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    return isSplit(node) && mayExpose(node, rewriter) && exposeSplit(node, rewriter);
  });
}

void exposePermutedFeatures(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    return isJaggedPermute(node) && mayExpose(node, rewriter) && exposePermuted(node, rewriter);
  });
}

}  // namespace recfuse
