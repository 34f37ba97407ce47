#include "tools/inspect/doubts.h"

#include <fmt/ranges.h>

#include <unordered_map>

#include "tools/inspect/noise.h"

namespace recfuse {
namespace {

at::Tensor differenceOf(const at::Tensor& a, const at::Tensor& b) {
  return a.is_complex() ? a.sub(b).abs().to(at::kDouble) : a.to(at::kDouble).sub(b.to(at::kDouble));
}

// A run that overflows says nothing of how far a finite value may be off.
at::Tensor finiteDifference(const at::Tensor& a, const at::Tensor& b) {
  return differenceOf(a, b).nan_to_num_(0, 0, 0);
}

at::Tensor lastBitsOf(const at::Tensor& values) {
  // A kernel may flush a tiny result to zero.
  const double tiny = values.scalar_type() == at::kHalf     ? 0x1p-24
                      : values.scalar_type() == at::kDouble ? std::numeric_limits<double>::min()
                                                            : std::numeric_limits<float>::min();
  return values.to(at::kDouble)
      .abs()
      .nan_to_num_(0, 0)
      .mul_(1.5 * noiseLevel(values.scalar_type()))
      .add_(tiny);
}

std::string coordinatesOf(int64_t index, c10::IntArrayRef sizes) {
  std::vector<int64_t> coordinates(sizes.size());
  for (size_t i = sizes.size(); i-- > 0; index /= sizes[i]) coordinates[i] = index % sizes[i];
  return fmt::format("{}", coordinates);
}

std::string textOf(const at::Tensor& element) {
  return element.is_floating_point() ? fmt::format("{:.9g}", element.item<double>())
                                     : c10::str(element.item());
}

}  // namespace

Doubts::Doubts(const std::vector<Pair>& pairs) {
  for (const Pair& pair : pairs) {
    if (!pair.first.isTensor() && pair.first == pair.second) continue;
    const at::Tensor a = elementsOf(pair.first);
    const at::Tensor b = elementsOf(pair.second);
    if (a.equal(b)) continue;
    const at::Tensor index = whereEqual(a, b).logical_not_().nonzero().flatten();
    if (index.numel() == 0) continue;
    Doubt& doubt = doubts_.emplace_back(
        Doubt{pair, index, a.index_select(0, index), b.index_select(0, index)});
    doubt.excess = differenceOf(doubt.value, doubt.reference).abs_();
  }
}

void Doubts::clear(const std::function<at::Tensor(Doubt&)>& test) {
  for (Doubt& doubt : doubts_) {
    const at::Tensor explained = test(doubt);
    if (!explained.defined()) continue;
    const at::Tensor kept = explained.logical_not().nonzero().flatten();
    for (at::Tensor* each : {&doubt.index, &doubt.reference, &doubt.value, &doubt.excess})
      *each = each->index_select(0, kept);
  }
  std::erase_if(doubts_, [](const Doubt& doubt) { return doubt.index.numel() == 0; });
}

void Doubts::clearBy(const std::vector<Pair>& pairs,
                     const std::function<at::Tensor(Doubt&, const at::Tensor& other)>& test) {
  std::unordered_map<std::string_view, const Pair*> byPlace;
  for (const Pair& pair : pairs) byPlace[pair.place] = &pair;
  clear([&](Doubt& doubt) {
    const auto found = byPlace.find(doubt.pair.place);
    if (found == byPlace.end()) return at::Tensor();
    return test(doubt, elementsOf(found->second->second).index_select(0, doubt.index));
  });
}

void Doubts::allowLastBits() {
  clear([](Doubt& doubt) {
    return isPlainFloat(doubt.value) ? doubt.excess.le(lastBitsOf(doubt.reference)) : at::Tensor();
  });
}

void Doubts::allowUsualTolerances() {
  clear([](Doubt& doubt) {
    const c10::ScalarType dtype = doubt.value.scalar_type();
    const double relative = dtype == at::kHalf ? 1e-3 : dtype == at::kBFloat16 ? 1.6e-2 : 1.3e-6;
    return isPlainFloat(doubt.value) ? doubt.value.isclose(doubt.reference, relative, 1e-5)
                                     : at::Tensor();
  });
}

void Doubts::allowPrecise(const std::vector<Pair>& pairs) {
  clearBy(pairs, [](Doubt& doubt, const at::Tensor& other) {
    if (!isPlainFloat(other)) return at::Tensor();
    const at::Tensor shift = finiteDifference(other, doubt.reference);
    const at::Tensor off = differenceOf(doubt.value, doubt.reference);
    doubt.excess = off.sub(off.clamp(shift.clamp_max(0), shift.clamp_min(0))).abs_();
    return doubt.excess.le(lastBitsOf(doubt.reference)).logical_or_(whereEqual(other, doubt.value));
  });
}

void Doubts::allowNoise(const std::vector<Pair>& pairs, double reach) {
  clearBy(pairs, [&](Doubt& doubt, const at::Tensor& other) {
    at::Tensor same = whereEqual(other, doubt.value);
    if (!isPlainFloat(other)) return same;
    return same.logical_or(
        doubt.excess.le(finiteDifference(other, doubt.reference).abs_().mul_(reach)));
  });
}

size_t Doubts::requestCount() const {
  return doubts_.empty() ? 0 : doubts_.back().pair.request + 1;
}

std::vector<std::string> Doubts::describe() const {
  return c10::fmap(doubts_, [](const Doubt& doubt) {
    const Pair& pair = doubt.pair;
    if (!pair.first.isTensor())
      return c10::str(pair.place, " is ", pair.first, " and ", pair.second);
    const at::Tensor sizes = differenceOf(doubt.value, doubt.reference).abs_();
    const auto worst = sizes.argmax().item<int64_t>();
    const at::Tensor& whole = pair.first.toTensor();
    return fmt::format("{} differs in {} of {} elements, by up to {:g}: at {} it is {} and {}",
                       pair.place, doubt.index.numel(), whole.numel(), sizes[worst].item<double>(),
                       coordinatesOf(doubt.index[worst].item<int64_t>(), whole.sizes()),
                       textOf(doubt.reference[worst]), textOf(doubt.value[worst]));
  });
}

}  // namespace recfuse
