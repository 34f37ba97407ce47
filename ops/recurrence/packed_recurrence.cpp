// A GRU or an LSTM over padded histories and their lengths, by way of torch's packing. As one call,
// it treats each row by itself, so a row program can hold it.
#include <ATen/core/functional.h>
#include <ATen/ops/_pack_padded_sequence.h>
#include <ATen/ops/_pad_packed_sequence.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <torch/library.h>

namespace recfuse {
namespace {

using at::Tensor;

class Packing {
 public:
  Packing(const Tensor& input, const Tensor& lengths, bool batchFirst)
      : rows_(batchFirst ? 0 : 1), length_(input.size(1 - rows_)) {
    const auto [sorted, order] = lengths.sort(-1, true);
    order_ = order.to(input.device());
    inverse_ = order_.argsort();
    std::tie(data, batchSizes) =
        at::_pack_padded_sequence(input.index_select(rows_, order_), sorted, batchFirst);
  }

  Tensor sorted(const Tensor& state) const { return state.index_select(1, order_); }
  Tensor unsorted(const Tensor& state) const { return state.index_select(1, inverse_); }
  // To the length of the input, if `length` is negative.
  Tensor padded(const Tensor& output, const at::Scalar& filler, int64_t length) const {
    return std::get<0>(at::_pad_packed_sequence(output, batchSizes, rows_ == 0, filler,
                                                length < 0 ? length_ : length))
        .index_select(rows_, inverse_);
  }

  Tensor data;
  Tensor batchSizes;

 private:
  int64_t rows_;
  int64_t length_;
  Tensor order_;
  Tensor inverse_;
};

std::tuple<Tensor, Tensor> packedGru(const Tensor& input, const Tensor& lengths,
                                     const Tensor& start, at::TensorList weights, bool hasBiases,
                                     int64_t layers, bool bidirectional, bool batchFirst,
                                     const at::Scalar& filler, int64_t length) {
  const Packing packing(input, lengths, batchFirst);
  const auto [output, last] = at::gru(packing.data, packing.batchSizes, packing.sorted(start),
                                      weights, hasBiases, layers, 0, false, bidirectional);
  return {packing.padded(output, filler, length), packing.unsorted(last)};
}

std::tuple<Tensor, Tensor, Tensor> packedLstm(const Tensor& input, const Tensor& lengths,
                                              at::TensorList start, at::TensorList weights,
                                              bool hasBiases, int64_t layers, bool bidirectional,
                                              bool batchFirst, const at::Scalar& filler,
                                              int64_t length) {
  const Packing packing(input, lengths, batchFirst);
  const auto sorted = c10::fmap(start, [&](const Tensor& state) { return packing.sorted(state); });
  const auto [output, last, cell] = at::lstm(packing.data, packing.batchSizes, sorted, weights,
                                             hasBiases, layers, 0, false, bidirectional);
  return {packing.padded(output, filler, length), packing.unsorted(last), packing.unsorted(cell)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  const std::string rest =
      "Tensor[] params, bool has_biases, int num_layers, bool bidirectional, bool batch_first, "
      "Scalar padding_value, int total_length) -> (Tensor, Tensor";
  library.def(("packed_gru(Tensor input, Tensor lengths, Tensor hx, " + rest + ")").c_str(),
              packedGru);
  library.def(
      ("packed_lstm(Tensor input, Tensor lengths, Tensor[] hx, " + rest + ", Tensor)").c_str(),
      packedLstm);
}

}  // namespace recfuse
