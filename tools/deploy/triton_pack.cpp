#include "tools/deploy/triton_pack.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <c10/util/hash.h>
#include <fmt/ranges.h>

#include <numeric>

#include "tools/inspect/json.h"

namespace recfuse {
namespace {

constexpr const char* kClient =
#include <pack_py.inc>
    ;

std::string numpyTypeOf(const Port& port) {
  return std::string(c10::getDtypeNames(port.seen[0].scalar_type()).first);
}

// Triton has no tensor without dimensions.
int64_t rankOf(const Port& port) { return std::max<int64_t>(port.seen[0].dim(), 1); }

std::string refuseIf(const std::string& condition, const std::string& cause) {
  return fmt::format("  assert not ({}), \"malformed pack: {}\"\n", condition, cause);
}

}  // namespace

PackLayout::PackLayout(const std::vector<Port>& inputs) : inputs_(inputs), order_(inputs.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](size_t i) { return inputs[i].name; });
  members_[kHeadPack];
  Json described = Json::array();
  for (const size_t i : order_) {
    members_["packed_" + numpyTypeOf(inputs[i])].push_back(i);
    described.push_back(
        {{"name", inputs[i].name}, {"dtype", numpyTypeOf(inputs[i])}, {"rank", rankOf(inputs[i])}});
  }
  constexpr size_t kHexDigits = 15;
  checksum_ = std::stoll(c10::sha1(dump(described)).str().substr(0, kHexDigits), nullptr, 16);
  description_ = dump({{"checksum", checksum_}, {"inputs", described}}, 1);
}

Tensors PackLayout::pack(const Tensors& request) const {
  std::vector<int64_t> head{checksum_};
  for (const size_t i : order_) {
    if (request[i].dim() == 0) head.push_back(1);
    head.insert(head.end(), request[i].sizes().begin(), request[i].sizes().end());
  }
  return c10::fmap(members_, [&](const auto& pack) {
    Tensors parts = c10::fmap(pack.second, [&](size_t i) { return request[i].flatten().cpu(); });
    if (pack.first == kHeadPack) parts.insert(parts.begin(), at::tensor(head));
    return at::cat(parts);
  });
}

std::vector<Port> PackLayout::packs() const {
  std::vector<Port> ports = c10::fmap(members_, [](const auto& pack) { return Port{pack.first}; });
  for (size_t sample = 0; sample < inputs_[0].seen.size(); ++sample) {
    const Tensors packed =
        pack(c10::fmap(inputs_, [&](const Port& port) { return port.seen[sample]; }));
    for (size_t i = 0; i < ports.size(); ++i) ports[i].seen.push_back(packed[i]);
  }
  return ports;
}

std::string PackLayout::unpackingCode() const {
  std::vector<std::string> head{"checksum"};
  std::vector<std::vector<std::string>> sizes(inputs_.size());
  for (const size_t i : order_) {
    while (std::ssize(sizes[i]) < rankOf(inputs_[i]))
      sizes[i].push_back(head.emplace_back(fmt::format("n{}", head.size())));
  }
  std::string code = refuseIf(fmt::format("{}.numel() < {}", kHeadPack, head.size()),
                              "packed_int64 is too short to hold the sizes");
  code += fmt::format("  head: List[int] = {}.narrow(0, 0, {}).tolist()\n  {} = head\n", kHeadPack,
                      head.size(), fmt::join(head, ", "));
  code += refuseIf(fmt::format("checksum != {}", checksum_),
                   "it was not made with the pack.json of this model");
  code += refuseIf("min(head) < 0", "a size is negative");
  for (const auto& [name, members] : members_) {
    auto counts =
        c10::fmap(members, [&](size_t i) { return fmt::format("{}", fmt::join(sizes[i], " * ")); });
    auto parts = c10::fmap(members, [](size_t i) { return fmt::format("i{}", i); });
    if (name == kHeadPack) {
      counts.insert(counts.begin(), std::to_string(head.size()));
      parts.insert(parts.begin(), "_");
    }
    code += fmt::format("  counts = [{}]\n", fmt::join(counts, ", "));
    code += refuseIf(fmt::format("sum(counts) != {0}.numel() or max(counts) > {0}.numel()", name),
                     name + " has another length than the sizes add up to");
    code += fmt::format("  {}, = {}.split_with_sizes(counts)\n", fmt::join(parts, ", "), name);
  }
  for (const size_t i : order_) {
    if (sizes[i].size() > 1)
      code += fmt::format("  i{0} = i{0}.view({1})\n", i, fmt::join(sizes[i], ", "));
  }
  return code;
}

std::map<std::string, std::string> PackLayout::clientFiles() const {
  return {{"pack.py", kClient}, {"pack.json", description_ + "\n"}};
}

}  // namespace recfuse
