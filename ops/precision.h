#pragma once

#include <cstdint>

namespace recfuse {

// In which the layers of a model multiply.
enum class Precision : uint8_t { Float32, Bfloat16, Int8 };

constexpr const char* nameOf(Precision precision) {
  return precision == Precision::Int8       ? "int8"
         : precision == Precision::Bfloat16 ? "bfloat16"
                                            : "float32";
}

}  // namespace recfuse
