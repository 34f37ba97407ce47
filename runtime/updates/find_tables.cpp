#include "runtime/updates/find_tables.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/import.h>

#include "ops/request/request_probe.h"
#include "ops/rows/ir/binding.h"
#include "passes/fusions/quantized/table_layout.h"
#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "passes/pipeline.h"
#include "runtime/blank_requests.h"
#include "runtime/fast_path.h"
#include "runtime/updates/features_of_ids.h"

namespace recfuse {
namespace {

using Path = std::vector<IValue>;
using Format = Table::Format;

std::string dotted(c10::ArrayRef<IValue> path) {
  return fmt::format("{}", fmt::join(c10::fmap(path,
                                               [](const IValue& step) {
                                                 return step.isString() ? step.toStringRef()
                                                                        : c10::str(step);
                                               }),
                                     "."));
}

Number quantizedType(int64_t bits) {
  return bits == 8 ? Number::Int8 : bits == 4 ? Number::Int4 : Number::Int2;
}

void requireIdsBelow(const at::Tensor& ids, int64_t count) {
  if (ids.numel() > 0 && ids.max().item<int64_t>() >= count)
    throw Error(fmt::format("id {} is not among its {} ids", ids.max().item<int64_t>(), count));
}

class TableFinder {
 public:
  TableFinder(const ModuleState& state, Recipes& recipes, const Labels& labels)
      : state_(state), recipes_(recipes), labels_(labels) {}

  void visit(Node* node) {
    static const Names kOfFloats{"aten::embedding", "aten::embedding_bag", "aten::_embedding_bag",
                                 "aten::_embedding_bag_forward_only"};
    const std::string_view name = nameOf(node);
    if (isTableBatchedLookup(node)) addTableBatch(node);
    const bool isQuantized = name.starts_with("quantized::embedding_") && !name.ends_with("pack");
    if (kOfFloats.contains(name) || isQuantized) addLoneTable(node, isQuantized);
  }

  std::vector<Table> finish() && {
    std::map<std::string, int> counts;
    for (Table& table : tables_) {
      if (table.name.empty()) table.name = table.features.empty() ? "table" : table.features[0];
      ++counts[table.name];
    }
    std::map<std::string, int> numbers;
    for (Table& table : tables_) {
      if (counts[table.name] == 1) continue;
      if (table.name.ends_with(".weight")) table.obstacle = "it is one shard of a table";
      table.name += fmt::format("#{}", numbers[table.name]++);
    }
    return std::move(tables_);
  }

 private:
  Path pathOf(Value* value) const {
    Node* maker = value->node();
    if (maker->kind() == c10::prim::GetAttr) {
      Path path = pathOf(maker->input());
      const bool isKnown = !path.empty() || maker->input() == maker->owningGraph()->inputs()[0];
      if (isKnown) path.emplace_back(maker->s(c10::attr::name));
      return path;
    }
    Path path;
    const auto tensor = constantTensor(value);
    for (const StatePath* step = tensor ? state_.pathOf(*tensor) : nullptr; step != nullptr;
         step = step->parent.get()) {
      if (!step->step.isNone()) path.insert(path.begin(), step->step);
    }
    return path;
  }

  IValue valueOf(Value* value) const {
    const auto tensor = constantTensor(value);
    if (tensor) return *tensor;
    const Path path = pathOf(value);
    if (path.empty()) return {};
    for (const auto& [name, constant] : state_.adopted()) {
      if (path.size() == 1 && path[0] == name) return constant;
    }
    return valueAt(state_.module(), path);
  }

  void add(const at::Tensor& rows, Table table, const std::vector<std::string>& features) {
    const auto [place, isNew] =
        places_.try_emplace({rows.const_data_ptr(), table.start}, tables_.size());
    if (isNew) tables_.push_back(std::move(table));
    std::vector<std::string>& known = tables_[place->second].features;
    for (const std::string& feature : features) {
      if (std::ranges::count(known, feature) == 0) known.push_back(feature);
    }
  }

  void addLoneTable(Node* lookup, bool isQuantized) {
    const IValue held = valueOf(lookup->input(0));
    const auto [rows, packedBits] = rows::tensorIn(held);
    if (rows == nullptr || rows->dim() != 2 || rows->is_meta() ||
        recipes_.isComputedFromWeights(*rows))
      return;
    Table table{{.rows = rows->size(0), .width = rows->size(1)}};
    table.path = pathOf(lookup->input(0));
    table.name = dotted(table.path);
    if (table.name.starts_with("recfuse_")) table.name.clear();
    table.dtype = c10::getDtypeNames(rows->scalar_type()).first;
    if (isQuantized) {
      const std::string_view op = nameOf(lookup);
      const int64_t bits = op.find("4bit") != op.npos ? 4 : op.find("2bit") != op.npos ? 2 : 8;
      table.format = held.isObject() ? Format::Packed : Format::Rowwise;
      table.rowType = quantizedType(bits);
      table.dtype = fmt::format("int{}", bits);
      table.rowBytes = rows->size(1);
      table.width = bits == 8 ? table.rowBytes - 8 : (table.rowBytes - 4) * 8 / bits;
      if (const size_t own = table.name.find("_packed_params."); own != std::string::npos)
        table.name.replace(own, std::string::npos, "weight");
      if (constantBool(argument(lookup, "pruned_weights")) == true)
        followMapping(table, argument(lookup, "compressed_indices_mapping"));
    }
    add(*rows, std::move(table), featuresOf(lookup->input(1), 1, labels_));
  }

  void followMapping(Table& table, Value* given) const {
    const IValue mapping = valueOf(given);
    if (!mapping.isTensor()) {
      table.obstacle = "it is pruned, by a map that is no weight";
    } else if (mapping.toTensor().numel() > 1) {
      table.rowsOfIds = [map = mapping.toTensor()](const at::Tensor& ids) {
        requireIdsBelow(ids, map.numel());
        return map.index_select(0, ids);
      };
    }
  }

  // The model's own call, on ids of one feature.
  void followPruning(Table& table, Node* pruning, size_t feature) const {
    const IValue map = valueOf(pruning->input(2));
    const IValue starts = valueOf(pruning->input(3));
    if (!map.isTensor() || !starts.isTensor()) {
      table.obstacle = "it is pruned, by a map that is no weight";
      return;
    }
    const at::Tensor bounds = starts.toTensor().slice(0, static_cast<int64_t>(feature));
    const int64_t size = bounds[1].item<int64_t>() - bounds[0].item<int64_t>();
    if (size == 0) return;
    table.rowsOfIds = [map, size, bounds = bounds.slice(0, 0, 2),
                       op = std::string(nameOf(pruning))](const at::Tensor& ids) {
      requireIdsBelow(ids, op.ends_with("array_lookup") ? size : INT32_MAX);
      at::Tensor offsets = at::zeros({2}, c10::kInt);
      offsets[1] = ids.numel();
      jit::Stack stack{ids.to(c10::kInt), offsets, map, bounds};
      c10::Dispatcher::singleton().findSchemaOrThrow(op.c_str(), "").callBoxed(stack);
      return stack[0].toTensor();
    };
  }

  // FBGEMM's module lists its tables, if the export kept it.
  void readSpec(Table& table, size_t feature, Pooling pooling) const {
    if (table.path.empty()) return;
    const c10::ArrayRef<IValue> place = c10::ArrayRef(table.path).slice(0, table.path.size() - 1);
    const IValue owner = valueAt(state_.module(), place);
    if (!owner.isModule()) return;
    const IValue specs = owner.toModule().attr("embedding_specs", {});
    const IValue map = owner.toModule().attr("feature_table_map", {});
    if (!specs.isList() || !map.isIntList() || feature >= map.toListRef().size()) return;
    const auto& spec =
        specs.toListRef().at(map.toListRef()[feature].toInt()).toTupleRef().elements();
    table.name = table.shortName = spec.at(0).toStringRef();
    table.rows = spec.at(1).toInt();
    const size_t depth = place.size();
    if (table.name.empty() || depth < 2 ||
        (place[depth - 2] != "tbes" && place[depth - 2] != "_emb_modules"))
      return;
    Path trained = place.slice(0, depth - 2).vec();
    trained.insert(trained.end(), {pooling == Pooling::None ? "embeddings" : "embedding_bags",
                                   table.name, "weight"});
    table.name = dotted(trained);
  }

  std::vector<int64_t> checkedRowsOf(Value* ids) const {
    for (const jit::Use& use : ids->uses()) {
      if (isOp(use.user, "fbgemm::bounds_check_indices"))
        return recipes_.integersOf(use.user->input(0), c10::kLong).value_or(std::vector<int64_t>());
    }
    return {};
  }

  void addTableBatch(Node* lookup) {
    TableBatch batch;
    try {
      readFeatures(lookup, recipes_, batch);
    } catch (const UnknownLayout&) {
      return;
    }
    const size_t count = batch.features.size();
    const auto places = recipes_.integersOf(argument(lookup, "weights_placements"), c10::kInt);
    if (!places || places->size() != count) return;
    Value* ids = argument(lookup, "indices");
    const std::vector<int64_t> checked = checkedRowsOf(ids);
    while (!labels_.contains(ids->unique()) && sameIdsBefore(ids) != nullptr)
      ids = sameIdsBefore(ids);
    Node* maker = ids->node();
    const bool isPruned = nameOf(maker).starts_with("fbgemm::pruned_");
    const bool isHashed =
        maker->kind() == c10::prim::CallMethod && maker->s(c10::attr::name) == "lookup";
    const auto names = featuresOf(isPruned   ? maker->input(0)
                                  : isHashed ? maker->input(1)
                                             : ids,
                                  count, labels_);
    for (size_t i = 0; i < count; ++i) {
      const QuantizedFeature& feature = batch.features[i];
      const bool isManaged = (*places)[i] == 1 || (*places)[i] == 2;
      Value* holder = argument(lookup, isManaged ? "uvm_weights" : "dev_weights");
      const IValue bytes = valueOf(holder);
      if (!bytes.isTensor() || bytes.toTensor().is_meta()) continue;
      int64_t end = bytes.toTensor().numel();
      for (const QuantizedFeature& other : batch.features)
        end = other.start > feature.start ? std::min(end, other.start) : end;
      Table table{{.width = feature.width}, Format::TorchRec, feature.rowType,
                  pathOf(holder),           feature.start,    batch.rowBytes(feature)};
      table.dtype = fmt::format("{}{}", isQuantized(feature.rowType) ? "int" : "float",
                                bitsOf(feature.rowType));
      table.rows = checked.size() == count ? checked[i] : (end - feature.start) / table.rowBytes;
      readSpec(table, i, batch.pooling);
      if (isPruned) followPruning(table, maker, i);
      if (isHashed) table.obstacle = "it is pruned, by a hash map inside an object";
      add(bytes.toTensor(), std::move(table), names.empty() ? names : std::vector{names[i]});
    }
  }

  const ModuleState& state_;
  Recipes& recipes_;
  const Labels& labels_;
  std::vector<Table> tables_;
  std::map<std::pair<const void*, int64_t>, size_t> places_;
};

jit::Module onCpu(const jit::Module& module) {
  bool isThere = true;
  forEachTensor(module._ivalue(), [&](const at::Tensor& tensor) { isThere &= !tensor.is_cuda(); });
  if (isThere) return module;
  std::stringstream bytes;
  module.save(bytes);
  return jit::load(bytes, c10::kCPU);
}

}  // namespace

IValue valueAt(const jit::Module& module, c10::ArrayRef<IValue> path) {
  IValue value = module._ivalue();
  for (const IValue& step : path) {
    if (value.isGenericDict() && value.toGenericDict().contains(step)) {
      value = value.toGenericDict().at(step);
    } else {
      value = findItem(value, step, step.isInt() ? step.toInt() : -1).value_or(IValue());
    }
  }
  return value;
}

std::vector<Table> findTables(const jit::Module& given) {
  const PlainModes modes;
  ModuleState state(inEvalMode(onCpu(given)));
  const jit::Module& module = state.module();
  const OptimizeOptions options;
  const Pipeline pipeline(options);
  Remarks ignored;
  const std::vector<Request> samples = c10::fmap(
      savedBlanks(module), [](const Request& blank) { return filledIn(blank, 0, c10::kCPU); });
  try {
    const auto source = pipeline.prepare(
        module.find_method(kGeneralForward).value_or(module.get_method("forward")), ignored);
    while (true) {
      ConstantPool constants;
      Recipes recipes(state, /*repeatable=*/true);
      try {
        const Specialized code = pipeline.survey(*source, samples, {state, constants, recipes});
        TableFinder finder(state, recipes, code.labels);
        for (Node* node : allNodes(code.graph->block())) finder.visit(node);
        return std::move(finder).finish();
      } catch (const TrustWithdrawn&) {
        continue;
      }
    }
  } catch (const Unsupported& reason) {
    throw Error(fmt::format("the model's tables cannot be found, since {}", reason.what()));
  }
}

std::vector<TableInfo> tablesOf(const jit::Module& module) {
  const std::vector<Table> tables = findTables(module);
  return {tables.begin(), tables.end()};
}

}  // namespace recfuse
