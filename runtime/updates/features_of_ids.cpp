#include "runtime/updates/features_of_ids.h"

#include "passes/rules/rule.h"

namespace recfuse {
namespace {

// A key of a dict or the name of an argument. TorchEasyRec's keys end in ".values".
std::optional<std::string> nameInRequest(Value* ids) {
  Node* maker = ids->node();
  if (maker == ids->owningGraph()->param_node()) return ids->debugNameBase();
  auto key =
      maker->kind() == c10::aten::__getitem__ ? constantString(maker->input(1)) : std::nullopt;
  constexpr std::string_view kSuffix = ".values";
  if (key && key->ends_with(kSuffix)) key->resize(key->size() - kSuffix.size());
  return key;
}

}  // namespace

Value* sameIdsBefore(Value* ids) {
  static const Names kKeepIds{"aten::clone",     "aten::contiguous",    "aten::detach",
                              "aten::flatten",   "aten::reshape",       "aten::squeeze",
                              "aten::to",        "aten::type_as",       "aten::view",
                              "aten::unsqueeze", "prim::unchecked_cast"};
  Node* maker = ids->node();
  // TorchRec casts only if the dtype or the device differs.
  if (maker->kind() == c10::prim::If) {
    for (Block* block : maker->blocks()) {
      for (Value* each = block->outputs()[ids->offset()]; each != nullptr;
           each = sameIdsBefore(each)) {
        if (each->node()->owningBlock() != block) return each;
      }
    }
    return nullptr;
  }
  return kKeepIds.contains(nameOf(maker)) ? maker->input(0) : nullptr;
}

std::vector<std::string> featuresOf(Value* ids, size_t count, const Labels& labels) {
  if (const auto found = labels.find(ids->unique()); found != labels.end()) {
    std::vector<std::vector<std::string>> fitting = found->second;
    std::erase_if(fitting, [&](const auto& names) { return names.size() != count; });
    // With two ways to name them, a row could go to the wrong table.
    if (!fitting.empty()) return fitting.size() == 1 ? fitting[0] : std::vector<std::string>();
  }
  if (const auto name = count == 1 ? nameInRequest(ids) : std::nullopt) return {*name};
  if (Value* before = sameIdsBefore(ids)) return featuresOf(before, count, labels);
  Node* maker = ids->node();
  static const Names kKeepFeatures{"aten::repeat", "aten::tile", "aten::expand", "aten::remainder",
                                   "aten::clamp"};
  if (count == 1 && kKeepFeatures.contains(nameOf(maker)))
    return featuresOf(maker->input(0), 1, labels);
  const auto parts = isCat(maker) ? listElements(maker->input(0)) : std::nullopt;
  if (!parts || parts->size() != count) return {};
  std::vector<std::string> names;
  for (Value* part : *parts)
    std::ranges::copy(featuresOf(part, 1, labels), std::back_inserter(names));
  return names.size() == count ? names : std::vector<std::string>();
}

}  // namespace recfuse
