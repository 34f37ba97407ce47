// Matrix products, however they are spelled.
#include <cmath>

#include "ops/lowering/op_table.h"

namespace recfuse::rows {
namespace {

// Weights that are not packed are multiplied row by row, which larger ones would lose by.
constexpr int64_t kMostUnpackedWeights = 4096;

int64_t rankOf(const Tracked& value) { return value.twin.toTensor().dim(); }

Rows factorOf(const Call& call, const Tracked& value) {
  call.lowering.rounds();
  Rows rows = call.floats(value);
  const Register& own = call.draft.registers[registerOf(*rows.places.const_data_ptr<Place>())];
  const bool isWeight =
      own.home == Register::Home::Source && call.lowering.isWeight({static_cast<int>(own.index)});
  require(!isWeight || rows.places.numel() <= kMostUnpackedWeights,
          "its weights are no matrix, or the model writes to them");
  return rows;
}

// `weights` is packable, and sums over its dimension `summed`.
Rows timesPacked(const Call& call, const Rows& rows, const Tracked& weights, int64_t summed,
                 const Tracked* bias = nullptr) {
  const at::Tensor& matrix = weights.twin.toTensor();
  require(matrix.numel() > 0 && rows.rank() > 0 && rows.sizes.back() == Extent{matrix.size(summed)},
          "it mixes rows, or the steps of a history");
  return timesWeights(call.draft, rows, {*call.lowering.packable(weights), summed == 1, matrix},
                      bias != nullptr ? std::optional(call.floats(*bias)) : std::nullopt,
                      call.lowering.options.computesOnce);
}

bool isMatrix(const Call& call, const Tracked& value) {
  return call.lowering.packable(value) && rankOf(value) == 2;
}

Rows swapLastTwo(const Rows& rows) { return transposed(rows, rows.rank() - 2, rows.rank() - 1); }

Rows matmulOf(const Call& call, const Tracked& a, const Tracked& b) {
  if (isMatrix(call, b)) return timesPacked(call, factorOf(call, a), b, 0);
  if (isMatrix(call, a) && rankOf(b) > 1)
    return swapLastTwo(timesPacked(call, swapLastTwo(factorOf(call, b)), a, 1));
  const Rows left = factorOf(call, a);
  if (rankOf(b) == 1 && call.lowering.packable(b))
    return squeezed(timesPacked(call, left, b, 0), left.rank() - 1);
  const Rows right = factorOf(call, b);
  Rows product = timesRows(call.draft, left.rank() == 1 ? unsqueezed(left, 0) : left,
                           right.rank() == 1 ? unsqueezed(right, 1) : right);
  if (left.rank() == 1) product = squeezed(product, product.rank() - 2);
  return right.rank() == 1 ? squeezed(product, product.rank() - 1) : product;
}

Results lowerLinear(Call& call) {
  if (isMatrix(call, call[1]))
    return timesPacked(call, factorOf(call, call[0]), call[1], 1, call.given("bias"));
  require(rankOf(call[0]) > 1 && rankOf(call[1]) == 2, "its weights are no matrix");
  const Rows product =
      timesRows(call.draft, factorOf(call, call[0]), swapLastTwo(factorOf(call, call[1])));
  return call.given("bias") != nullptr ? call.map(Operation::Add, product, call.floats(call[2]))
                                       : product;
}

Results lowerAddProduct(Call& call) {
  for (const char* name : {"alpha", "beta"})
    require(call.constant(name).toScalar().toDouble() == 1, "it scales its terms");
  if (isMatrix(call, call[2]))
    return timesPacked(call, factorOf(call, call[1]), call[2], 0, &call[0]);
  return call.map(Operation::Add, matmulOf(call, call[1], call[2]), call.floats(call[0]));
}

// A convolution of width 1 is a layer over the channels.
Results lowerConvolution(Call& call) {
  const auto isAll = [&](const char* name, int64_t value) {
    const c10::IValue given = call.constant(name);
    return given.isIntList() && given.toIntVector() == std::vector{value};
  };
  require(rankOf(call[0]) == 3 && call.lowering.packable(call[1]) &&
              call[1].twin.toTensor().size(2) == 1 && isAll("stride", 1) && isAll("padding", 0) &&
              call.constant("groups").toInt() == 1 &&
              !call.constant("transposed").toOptional<bool>().value_or(false),
          "it is wider than one position");
  return swapLastTwo(
      timesPacked(call, swapLastTwo(factorOf(call, call[0])), call[1], 1, call.given("bias")));
}

// A tensor with a letter for each dimension.
struct Labelled {
  Rows rows;
  std::string labels;

  Rows as(const std::string& order) const {
    require(std::ranges::is_permutation(order, labels), "it sums over a dimension of one operand");
    std::vector<int64_t> from;
    for (const char label : order) from.push_back(static_cast<int64_t>(labels.find(label)));
    return permuted(rows, from);
  }
};

std::string lettersOf(const std::string& labels, const std::function<bool(char)>& keeps) {
  std::string kept;
  std::ranges::copy_if(labels, std::back_inserter(kept), keeps);
  return kept;
}

Rows contract(const Call& call, const Tracked& a, const std::string& ofA, const Tracked& b,
              const std::string& ofB, const std::string& ofResult) {
  if (isMatrix(call, a) && !isMatrix(call, b)) return contract(call, b, ofB, a, ofA, ofResult);
  const auto has = [](const std::string& labels, char label) {
    return labels.find(label) != std::string::npos;
  };
  const std::string shared =
      lettersOf(ofA, [&](char each) { return has(ofB, each) && has(ofResult, each); });
  const std::string summed =
      lettersOf(ofA, [&](char each) { return has(ofB, each) && !has(ofResult, each); });
  const std::string height = lettersOf(ofA, [&](char each) { return !has(ofB, each); });
  const std::string width = lettersOf(ofB, [&](char each) { return !has(ofA, each); });
  const std::string all = shared + height + width;
  Rows left = Labelled{factorOf(call, a), ofA}.as(shared + height + summed);
  if (isMatrix(call, b) && summed.size() == 1 && width.size() == 1)
    return Labelled{timesPacked(call, left, b, static_cast<int64_t>(ofB.find(summed))), all}.as(
        ofResult);

  Rows right = Labelled{factorOf(call, b), ofB}.as(shared + summed + width);
  const int64_t outer = std::ssize(shared) + std::ssize(height);
  require(std::equal(left.sizes.begin() + outer, left.sizes.end(),
                     right.sizes.begin() + std::ssize(shared),
                     [](const Extent& a, const Extent& b) {
                       return a == b || (a.axis != kNoAxis && b != Extent{}) ||
                              (b.axis != kNoAxis && a != Extent{});
                     }),
          "it sums over a size that is broadcast");
  const std::vector<Extent> widths(right.sizes.end() - std::ssize(width), right.sizes.end());
  const auto merge = [&](const Rows& rows, int64_t first, size_t count) {
    return count == 0 ? unsqueezed(rows, first)
                      : flattened(call.draft, rows, first, first + static_cast<int64_t>(count) - 1);
  };
  left = merge(left, outer, summed.size());
  right =
      merge(merge(right, std::ssize(shared), summed.size()), std::ssize(shared) + 1, width.size());
  // The last of the heights is the product's own, and the others are broadcast.
  for (size_t i = 1; i < height.size(); ++i) right = unsqueezed(right, std::ssize(shared));
  const Rows product =
      timesRows(call.draft, height.empty() ? unsqueezed(left, outer) : left, right);
  std::vector<Extent> sizes(product.sizes.begin(), product.sizes.begin() + outer);
  sizes.insert(sizes.end(), widths.begin(), widths.end());
  return Labelled{reshaped(call.draft, product, sizes), all}.as(ofResult);
}

Results lowerEinsum(Call& call) {
  std::string equation = call.constant("equation").toStringRef();
  std::erase(equation, ' ');
  const size_t comma = equation.find(',');
  const size_t arrow = equation.find("->");
  require(call.items(1).size() == 2 && arrow != std::string::npos &&
              equation.find('.') == std::string::npos,
          "it is no plain product of two operands");
  const std::array labels{equation.substr(0, comma), equation.substr(comma + 1, arrow - comma - 1)};
  for (const std::string& own : labels) {
    for (const char label : own)
      require(std::ranges::count(own, label) == 1, "it takes a diagonal");
  }
  return contract(call, call.items(1)[0], labels[0], call.items(1)[1], labels[1],
                  equation.substr(arrow + 2));
}

Results lowerTensordot(Call& call) {
  std::string ofA;
  std::string ofB;
  for (int64_t i = 0; i < rankOf(call[0]) + rankOf(call[1]); ++i)
    (i < rankOf(call[0]) ? ofA : ofB) += static_cast<char>(i + 1);
  std::string ofResult = ofA + ofB;
  require(!call.items(2).empty(), "it sums over nothing");
  const std::vector<int64_t> inA = call.dimensions("dims_self", rankOf(call[0]));
  const std::vector<int64_t> inB = call.dimensions("dims_other", rankOf(call[1]));
  for (size_t i = 0; i < inA.size(); ++i) {
    std::erase(ofResult, ofA[inA[i]]);
    std::erase(ofResult, std::exchange(ofB[inB[i]], ofA[inA[i]]));
  }
  return contract(call, call[0], ofA, call[1], ofB, ofResult);
}

Results lowerAttention(Call& call) {
  require(!call.constant("is_causal").toBool() && call.constant("dropout_p").toDouble() == 0,
          "it is causal, or drops out");
  const Rows query = factorOf(call, call[0]);
  const double scale = call.constant("scale").toOptional<double>().value_or(
      1 / std::sqrt(static_cast<double>(query.sizes.back().fixed)));
  Rows scores = call.map(Operation::Mul,
                         timesRows(call.draft, query, swapLastTwo(factorOf(call, call[1]))), scale);
  if (const Tracked* mask = call.given("attn_mask")) {
    const Rows hiding = mask->dtype() == c10::kBool
                            ? call.map(Operation::Where, call.floats(*mask), 0.0, -INFINITY)
                            : call.floats(*mask);
    scores = call.map(Operation::Add, scores, hiding);
  }
  // Unlike softmax, it gives zeros where all is hidden.
  const int64_t last = scores.rank() - 1;
  const Rows isHidden =
      call.map(Operation::Equal, reduced(call.draft, Operation::Max, scores, {last}), -INFINITY);
  return timesRows(call.draft,
                   call.map(Operation::Where, isHidden, 0.0, softmaxOf(call, scores, last)),
                   factorOf(call, call[2]));
}

const OpLowerings kProductLowerings{
    {{"linear"}, {OpLowering::Role::Computes, lowerLinear}},
    {{"matmul", "mm", "bmm", "mv"},
     {OpLowering::Role::Computes, [](Call& call) { return matmulOf(call, call[0], call[1]); }}},
    {{"addmm", "baddbmm"}, {OpLowering::Role::Computes, lowerAddProduct}},
    {{"conv1d", "_convolution"}, {OpLowering::Role::Computes, lowerConvolution}},
    {{"einsum"}, {OpLowering::Role::Computes, lowerEinsum}},
    {{"tensordot"}, {OpLowering::Role::Computes, lowerTensordot}},
    {{"scaled_dot_product_attention"}, {OpLowering::Role::Computes, lowerAttention}},
};

}  // namespace
}  // namespace recfuse::rows
