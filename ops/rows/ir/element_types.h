#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "ops/core/kernel_types.h"

namespace recfuse::rows {

// Calls `body` with a zero of the type.
template <class Body>
auto withElementType(Number type, const Body& body) {
  switch (type) {
    case Number::F32: return body(float{});
    case Number::I64: return body(int64_t{});
    case Number::I32: return body(int32_t{});
    case Number::F64: return body(double{});
    case Number::F16: return body(c10::Half{});
    case Number::BF16: return body(c10::BFloat16{});
    default: return body(uint8_t{});
  }
}

}  // namespace recfuse::rows
