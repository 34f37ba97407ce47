#include "runtime/updates/quantize_rows.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/quantized/cpu/fbgemm_utils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/quantize_per_channel.h>
#include <torch/custom_class.h>

#include <cfloat>

#include "ops/rows/ir/binding.h"

namespace recfuse {
namespace {

c10::IValue call(const char* op, torch::jit::Stack stack) {
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(op, "");
  handle.schema().checkAndNormalizeInputs<c10::Type>(stack);
  handle.callBoxed(stack);
  return stack[0];
}

at::Tensor asTorchRecDoes(const Table& table, const at::Tensor& floats) {
  constexpr int64_t kHeader = 4;
  if (!isQuantized(table.rowType))
    return floats.to(table.rowType == Number::F16 ? c10::kHalf : c10::kFloat).view(c10::kByte);
  const at::Tensor rows =
      call("fbgemm::FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", {floats, bitsOf(table.rowType)})
          .toTensor();
  return at::cat({rows.slice(1, -kHeader), rows.slice(1, 0, -kHeader)}, 1);
}

// As the observer of torch.ao's float_qparams_weight_only_qconfig.
std::pair<at::Tensor, at::Tensor> scalesAndZeroPoints(const Table& table,
                                                      const at::Tensor& floats) {
  const auto [least, most] = floats.aminmax(1);
  at::Tensor scales = most.sub(least).div(static_cast<double>((1 << bitsOf(table.rowType)) - 1));
  scales.masked_fill_(scales.le(FLT_EPSILON), 1);
  return {scales, least.neg().div(scales)};
}

}  // namespace

at::Tensor quantizeRows(const Table& table, const at::Tensor& floats) {
  if (table.format == Table::Format::TorchRec) {
    const at::Tensor rows = asTorchRecDoes(table, floats);
    return at::constant_pad_nd(rows, {0, table.rowBytes - rows.size(1)});
  }
  const bool inBytes = table.rowType == Number::Int8;
  if (table.format == Table::Format::Rowwise) {
    return call(inBytes                         ? "quantized::embedding_bag_byte_prepack"
                : table.rowType == Number::Int4 ? "quantized::embedding_bag_4bit_prepack"
                                                : "quantized::embedding_bag_2bit_prepack",
                {floats})
        .toTensor();
  }
  const auto [scales, zeroPoints] = scalesAndZeroPoints(table, floats);
  const c10::IValue packed =
      call("quantized::embedding_bag_prepack",
           {at::quantize_per_channel(floats, scales, zeroPoints, 0,
                                     inBytes ? c10::kQUInt8 : c10::kQUInt4x2)});
  return *rows::tensorIn(packed).rows;
}

std::function<void()> followPackedRows(const c10::IValue& object, const Table& table,
                                       const at::Tensor& rows, const at::Tensor& floats) {
  return [object, rows, parameters = scalesAndZeroPoints(table, floats)] {
    auto& packed =
        dynamic_cast<PackedEmbeddingBagWeight&>(*object.toObjectRef().getSlot(0).toCapsule());
    for (int64_t i = 0; i < rows.numel(); ++i) {
      const int64_t row = rows.const_data_ptr<int64_t>()[i];
      packed.w_scale.at(row) = parameters.first.const_data_ptr<float>()[i];
      packed.w_zp.at(row) = parameters.second.const_data_ptr<float>()[i];
    }
  };
}

}  // namespace recfuse
