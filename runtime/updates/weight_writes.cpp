#include "runtime/updates/weight_writes.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <fmt/ranges.h>

#include "ops/rows/ir/binding.h"
#include "passes/analysis/aliases.h"
#include "runtime/updates/quantize_rows.h"

namespace recfuse {
namespace {

bool isDenseTensor(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.is_meta() && !tensor.is_nested() &&
         !tensor.is_quantized();
}

// A name that TorchScript cannot save is in hex, as recfuse/_names.py writes it.
std::optional<size_t> slotOf(const c10::ClassType& type, const std::string& name) {
  if (const auto slot = type.findAttributeSlot(name)) return slot;
  return type.findAttributeSlot(fmt::format(
      "recfuse_hex_{:02x}", fmt::join(std::vector<uint8_t>(name.begin(), name.end()), "")));
}

IValue attributeNamed(const jit::Module& module, const std::string& name) {
  IValue value = module._ivalue();
  for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = name.find('.', start);
    const auto slot = value.isObject()
                          ? slotOf(*value.toObjectRef().type(), name.substr(start, end - start))
                          : std::nullopt;
    value = slot ? IValue(value.toObjectRef().getSlot(*slot)) : IValue();
  }
  return value;
}

const Table& tableNamed(const std::vector<Table>& tables, const std::string& name) {
  const std::array<std::function<bool(const Table&)>, 3> ways{
      [&](const Table& table) {
        return table.name.substr(0, table.name.rfind('#')) == name || table.name == name;
      },
      [&](const Table& table) { return !name.empty() && table.shortName == name; },
      [&](const Table& table) { return std::ranges::count(table.features, name) > 0; }};
  for (const auto& isNamed : ways) {
    std::vector<std::string> names;
    for (const Table& table : tables) {
      if (isNamed(table) && !table.obstacle.empty()) throw Error(table.obstacle);
      if (isNamed(table)) names.push_back(table.name);
    }
    if (names.size() > 1)
      throw Error(fmt::format("it could be {}. Name one of them", fmt::join(names, " or ")));
    if (!names.empty()) return *std::ranges::find_if(tables, isNamed);
  }
  throw Error(
      "the model has no such tensor, table or feature. Use the names of its state_dict(), which a "
      "frozen model lacks, or of its tables");
}

at::Tensor writable(const at::Tensor& weight) {
  if (!isDenseTensor(weight) || at::has_internal_overlap(weight) == at::MemOverlap::Yes)
    throw Error("it is not a dense tensor that can be written in place");
  return weight;
}

// On the CPU.
at::Tensor checkedRows(const at::Tensor& rows, int64_t count) {
  if (!isDenseTensor(rows) || rows.dim() != 1 || !c10::isIntegralType(rows.scalar_type(), false) ||
      count < 0)
    throw Error("the rows must be a 1-D tensor of integers, and the weight must have rows");
  at::Tensor numbers = rows.to(c10::kCPU, c10::kLong, false, /*copy=*/true).contiguous();
  std::vector<int64_t> sorted =
      c10::IntArrayRef(numbers.const_data_ptr<int64_t>(), numbers.numel()).vec();
  std::ranges::sort(sorted);
  if (!sorted.empty() && (sorted.front() < 0 || sorted.back() >= count)) {
    throw Error(fmt::format("row {} is not among its {}rows",
                            sorted.front() < 0 ? sorted.front() : sorted.back(),
                            count < INT64_MAX ? c10::str(count, " ") : ""));
  }
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    throw Error(fmt::format("row {} is given twice", *twice));
  return numbers;
}

void checkShape(const at::Tensor& values, const std::vector<int64_t>& sizes) {
  if (values.sizes() != sizes)
    throw Error(fmt::format("the new values have shape {}, not {}", values.sizes().vec(), sizes));
}

WeightWrite writeToTensor(const at::Tensor& weight, const WeightUpdate& update) {
  WeightWrite write{writable(weight)};
  std::vector<int64_t> sizes = weight.sizes().vec();
  if (update.rows) {
    write.rows = checkedRows(*update.rows, sizes.empty() ? -1 : sizes[0]).to(weight.device());
    sizes[0] = write.rows->numel();
  }
  const at::Tensor& values = update.values;
  checkShape(values, sizes);
  if (values.dtype() != weight.dtype() &&
      !(values.is_floating_point() && weight.is_floating_point())) {
    throw Error(fmt::format("the new values are {}, not {}", c10::toString(values.scalar_type()),
                            c10::toString(weight.scalar_type())));
  }
  write.values = values.to(weight.device(), weight.scalar_type());
  return write;
}

// The ids and the floats of the rows that the table has.
std::pair<at::Tensor, at::Tensor> checkedFloats(const Table& table, const WeightUpdate& update) {
  const at::Tensor& values = update.values;
  const int64_t all = table.rowsOfIds && values.dim() > 0 ? values.size(0) : table.rows;
  const at::Tensor ids = update.rows
                             ? checkedRows(*update.rows, table.rowsOfIds ? INT64_MAX : table.rows)
                             : at::arange(all);
  checkShape(values, {ids.numel(), table.width});
  if (!values.is_floating_point())
    throw Error(
        fmt::format("the new values are {}, not floats", c10::toString(values.scalar_type())));
  const at::Tensor floats = values.to(c10::kCPU, c10::kFloat).contiguous();
  // A scale and a bias are halves.
  constexpr double kLargestHalf = 65504;
  const bool hasHalves = table.format == Table::Format::TorchRec || table.rowType != Number::Int8;
  const at::Tensor isBad =
      floats.abs().amax(1).le(hasHalves ? kLargestHalf : FLT_MAX).logical_not();
  if (isQuantized(table.rowType) && isBad.any().item<bool>()) {
    throw Error(fmt::format("row {} holds NaN or a number that is too large to quantize",
                            ids.masked_select(isBad)[0].item<int64_t>()));
  }
  if (!table.rowsOfIds || ids.numel() == 0) return {ids, floats};
  const at::Tensor rows = table.rowsOfIds(ids);
  const at::Tensor kept = rows.ge(0).nonzero().flatten();
  return {checkedRows(rows.index_select(0, kept), table.rows), floats.index_select(0, kept)};
}

WeightWrite writeToTable(const jit::Module& module, const Table& table,
                         const WeightUpdate& update) {
  const IValue held = valueAt(module, table.path);
  const at::Tensor* bytes = rows::tensorIn(held).rows;
  // Freezing may have computed from a table of floats.
  const bool isFrozen = table.format == Table::Format::Floats && !table.path.empty() &&
                        table.path[0] == "recfuse_weights";
  if (bytes == nullptr || isFrozen || !isRewritten(module))
    throw Error("the model was frozen, or is not rewritten, and so has no such tensor");
  if (table.format == Table::Format::Floats) return writeToTensor(*bytes, update);
  const int64_t size = table.rows * table.rowBytes;
  if (bytes->scalar_type() != c10::kByte || !bytes->is_contiguous() ||
      bytes->numel() < table.start + size)
    throw Error("its tensor was replaced by one of another dtype or size");
  const auto [rows, floats] = checkedFloats(table, update);
  WeightWrite write{
      writable(*bytes).flatten().narrow(0, table.start, size).view({table.rows, table.rowBytes}),
      rows.to(bytes->device())};
  write.values = rows.numel() > 0 ? quantizeRows(table, floats).to(bytes->device())
                                  : write.target.slice(0, 0, 0);
  if (table.format == Table::Format::Packed)
    write.alsoWrite = followPackedRows(held, table, rows, floats);
  // torch copies element by element.
  if (table.rowBytes % 8 == 0 && write.target.storage_offset() % 8 == 0) {
    write.target = write.target.view(c10::kLong);
    write.values = write.values.view(c10::kLong);
  }
  return write;
}

WeightWrite writeFor(const jit::Module& module, const WeightUpdate& update,
                     const std::function<const std::vector<Table>&()>& tables) {
  if (!isDenseTensor(update.values)) throw Error("the new values are not a dense tensor");
  const IValue weight = attributeNamed(module, update.name);
  if (!weight.isTensor()) return writeToTable(module, tableNamed(tables(), update.name), update);
  if (weight.toTensor().scalar_type() == c10::kByte && update.values.is_floating_point()) {
    if (const auto table = std::ranges::find(tables(), update.name, &Table::name);
        table != tables().end())
      return writeToTable(module, tableNamed(tables(), update.name), update);
  }
  return writeToTensor(weight.toTensor(), update);
}

}  // namespace

void WeightWrite::writeTo(const at::Tensor& likeTarget) const {
  if (!rows) return void(likeTarget.copy_(values));
  // What row programs keep of those rows follows.
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("recfuse_tools::write_rows", "")
      .typed<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)>()
      .call(likeTarget, *rows, values);
}

void WeightWrite::apply() const {
  writeTo(target);
  if (alsoWrite) alsoWrite();
}

std::vector<WeightWrite> prepareWrites(const jit::Module& module,
                                       const std::vector<WeightUpdate>& updates,
                                       const std::function<const std::vector<Table>&()>& tables) {
  std::vector<WeightWrite> writes;
  std::unordered_set<const void*> written;
  for (const WeightUpdate& update : updates) {
    try {
      written.insert(storageOf(writes.emplace_back(writeFor(module, update, tables)).target));
    } catch (const Error& reason) {
      throw Error(
          fmt::format("cannot update '{}': {}. Nothing was changed.", update.name, reason.what()));
    }
  }
  for (WeightWrite& write : writes) {
    if (written.contains(storageOf(write.values))) write.values = write.values.clone();
  }
  return writes;
}

}  // namespace recfuse
