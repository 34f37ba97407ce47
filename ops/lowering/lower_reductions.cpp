// Sums, maxima, and the normalizations that are made of them.
#include <numeric>

#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

Rows sizeOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions,
              int64_t less = 0) {
  const Extent size = productOf(c10::fmap(dimensions, [&](int64_t i) { return rows.sizes[i]; }));
  if (size.isFixed())
    return call.lowering.number(static_cast<double>(std::max<int64_t>(size.fixed - less, 0)));
  return call.map(Operation::Sub,
                  converted(call.draft, valueOfSize(call.draft, size), Storage::F32),
                  static_cast<double>(less));
}

Rows sumOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  call.lowering.rounds();
  return reduced(call.draft, Operation::Add, rows, dimensions);
}

Rows meanOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  return call.map(Operation::Div, sumOver(call, rows, dimensions),
                  sizeOver(call, rows, dimensions));
}

// The second mean takes out the rounding of the first, which a small spread would magnify.
Rows centredOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  const Rows nearly = call.map(Operation::Sub, rows, meanOver(call, rows, dimensions));
  return call.map(Operation::Sub, nearly, meanOver(call, nearly, dimensions));
}

using Reduce = Rows (*)(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions);

OpLowering reduction(Reduce reduce) {
  return {OpLowering::Role::Computes, [=](Call& call) {
            require(call[0].twin.isTensor() && call.given("other") == nullptr,
                    "it reduces no tensor");
            // Floats count a mask exactly.
            const bool counts = call[0].dtype() == c10::kBool && call.dtype() == c10::kLong;
            Rows rows = counts ? call.lowering.operand(call[0], c10::kBool) : call.floats(call[0]);
            std::vector<int64_t> dimensions = call.dimensions("dim", rows.rank());
            std::ranges::sort(dimensions);
            rows = counts ? reduced(call.draft, Operation::Add, rows, dimensions)
                          : reduce(call, rows, dimensions);
            for (; rows.rank() > call.twins[0].toTensor().dim(); dimensions.pop_back())
              rows = squeezed(rows, dimensions.back());
            return rows;
          }};
}

template <Operation Kind>
Rows extremeOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  // Of two zeros, torch may keep the other.
  call.lowering.rounds();
  return reduced(call.draft, Kind, rows, dimensions);
}

template <Operation Kind>
Results lowerExtreme(Call& call) {
  if (call.given("other") == nullptr) return reduction(extremeOver<Kind>).lower(call);
  return findLowering(Kind == Operation::Max ? "aten::maximum" : "aten::minimum")->lower(call);
}

Rows normOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  const c10::IValue order = call.constant(call.given("ord") != nullptr ? "ord" : "p");
  require(order.isNone() || order.toScalar().toDouble() == 2, "it is no Euclidean norm");
  return call.map(Operation::Sqrt, sumOver(call, call.map(Operation::Mul, rows, rows), dimensions));
}

Rows varianceOver(const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
  const c10::IValue unbiased = call.constant("unbiased");
  const double less =
      unbiased.isBool()
          ? static_cast<double>(unbiased.toBool())
          : call.constant("correction").toOptional<at::Scalar>().value_or(1).toDouble();
  require(less == 0 || less == 1, "its correction is neither 0 nor 1");
  const Rows centred = centredOver(call, rows, dimensions);
  return call.map(Operation::Div,
                  sumOver(call, call.map(Operation::Mul, centred, centred), dimensions),
                  sizeOver(call, rows, dimensions, static_cast<int64_t>(less)));
}

Rows belowMaximum(const Call& call, const Rows& rows, int64_t dimension) {
  return call.map(Operation::Sub, rows, reduced(call.draft, Operation::Max, rows, {dimension}));
}

Results lowerSoftmax(Call& call) {
  const Rows rows = call.floats(call[0]);
  return softmaxOf(call, rows, call.dimension("dim", rows.rank()));
}

Results lowerLogSoftmax(Call& call) {
  const int64_t dimension = call.dimension("dim", call.twins[0].toTensor().dim());
  const Rows shifted = belowMaximum(call, call.floats(call[0]), dimension);
  const Rows total = sumOver(call, call.map(Operation::Exp, shifted), {dimension});
  return call.map(Operation::Sub, shifted, call.map(Operation::Log, total));
}

Results lowerLayerNorm(Call& call) {
  Rows rows = call.floats(call[0]);
  std::vector<int64_t> dimensions(call.constant("normalized_shape").toListRef().size());
  std::iota(dimensions.begin(), dimensions.end(), rows.rank() - std::ssize(dimensions));
  for (const int64_t i : dimensions)
    require(rows.sizes[i].isFixed(), "it mixes rows, or the steps of a history");
  rows = centredOver(call, rows, dimensions);
  const Rows variance = meanOver(call, call.map(Operation::Mul, rows, rows), dimensions);
  const Rows spread = call.map(Operation::Sqrt,
                               call.map(Operation::Add, variance, call.constant("eps").toDouble()));
  rows = call.map(Operation::Mul, rows, call.map(Operation::Div, 1.0, spread));
  const Tracked* weight = call.given("weight");
  const Tracked* bias = call.given("bias");
  if (weight != nullptr && bias != nullptr)
    return call.map(Operation::MulAdd, rows, call.floats(*weight), call.floats(*bias));
  if (weight != nullptr) return call.map(Operation::Mul, rows, call.floats(*weight));
  return bias != nullptr ? call.map(Operation::Add, rows, call.floats(*bias)) : rows;
}

Results lowerCosine(Call& call) {
  std::array both{call.floats(call[0]), call.floats(call[1])};
  broadcast(call.draft, both);
  const std::vector<int64_t> dimensions = call.dimensions("dim", both[0].rank());
  for (Rows& rows : both)
    rows = call.map(Operation::Div, rows,
                    call.map(Operation::Max, normOver(call, rows, dimensions),
                             call.constant("eps").toDouble()));
  return squeezed(sumOver(call, call.map(Operation::Mul, both[0], both[1]), dimensions),
                  dimensions[0]);
}

Results lowerBatchNorm(Call& call) {
  call.lowering.rounds();
  const Rows rows = call.floats(call[0]);
  require(!call.constant("training").toBool() && rows.rank() > 1 && rows.sizes[1].isFixed(),
          "it mixes rows, or the steps of a history");
  Pack pack{.epsilon = call.constant("eps").toDouble()};
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    const Tracked* part = call.given(name);
    require(part == nullptr || (call.lowering.packable(*part) && part->twin.toTensor().dim() == 1),
            "its statistics are not fixed float32 weights");
    pack.sources.push_back(part != nullptr ? *call.lowering.packable(*part) : -1);
  }
  const auto packed = [&](Pack::Kind kind) {
    std::vector<Extent> sizes(rows.rank() - 1);
    sizes[0] = rows.sizes[1];
    const int id = call.draft.addRegister({Register::Home::Pack,
                                           Storage::F32,
                                           {},
                                           sizes[0].fixed,
                                           std::ssize(call.draft.program.packs)});
    call.draft.program.packs.emplace_back(pack).kind = kind;
    return call.draft.rowsOf(id, sizes);
  };
  const Rows scale = packed(Pack::Kind::Scale);
  return call.map(Operation::MulAdd, rows, scale, packed(Pack::Kind::Shift));
}

const OpLowerings kReductionLowerings{
    {{"sum"}, reduction(sumOver)},
    {{"mean"}, reduction(meanOver)},
    {{"amax"}, reduction(extremeOver<Operation::Max>)},
    {{"amin"}, reduction(extremeOver<Operation::Min>)},
    {{"max"}, {OpLowering::Role::Computes, lowerExtreme<Operation::Max>}},
    {{"min"}, {OpLowering::Role::Computes, lowerExtreme<Operation::Min>}},
    {{"linalg_vector_norm", "norm", "frobenius_norm"}, reduction(normOver)},
    {{"var"}, reduction(varianceOver)},
    {{"std"},
     reduction([](const Call& call, const Rows& rows, const std::vector<int64_t>& dimensions) {
       return call.map(Operation::Sqrt, varianceOver(call, rows, dimensions));
     })},
    {{"softmax"}, {OpLowering::Role::Computes, lowerSoftmax}},
    {{"log_softmax"}, {OpLowering::Role::Computes, lowerLogSoftmax}},
    {{"cosine_similarity"}, {OpLowering::Role::Computes, lowerCosine}},
    {{"layer_norm"}, {OpLowering::Role::Computes, lowerLayerNorm}},
    {{"batch_norm"}, {OpLowering::Role::Computes, lowerBatchNorm}},
};

}  // namespace

Rows softmaxOf(const Call& call, const Rows& rows, int64_t dimension) {
  const Rows powers = call.map(Operation::Exp, belowMaximum(call, rows, dimension));
  return call.map(Operation::Div, powers, sumOver(call, powers, {dimension}));
}

}  // namespace recfuse::rows
