#pragma once

#include <ATen/ops/cat.h>

#include <algorithm>
#include <cstring>

#include "ops/core/tensors.h"

namespace recfuse {

// One tensor as it is, or the concatenation of several.
inline at::Tensor join(TensorSpan parts) {
  return parts.size() == 1 ? parts[0] : at::cat(parts.vec());
}

// The elements of join(parts), read from the parts where they lie if that is possible.
class JoinedTensor {
 public:
  struct Piece {
    int64_t begin;
    int64_t end;
    char* data;
  };

  JoinedTensor(TensorSpan parts, size_t maxPieces) {
    const at::Tensor& first = parts[0];
    bool inOnePiece = parts.size() > maxPieces;
    for (size_t i = 0; i < parts.size() && !inOnePiece; ++i) {
      inOnePiece = !isPlain(parts[i], first.device()) || parts[i].dim() != 1 ||
                   parts[i].dtype() != first.dtype() || !parts[i].is_contiguous();
    }
    model_ = inOnePiece ? join(parts).contiguous() : first;
    for (size_t i = 0; i < (inOnePiece ? 1 : parts.size()); ++i) {
      const at::Tensor& part = inOnePiece ? model_ : parts[i];
      pieces_.push_back({size_, size_ + part.numel(), bytesOf(part)});
      size_ += part.numel();
    }
  }

  // Has the dtype and the device. If it is not 1-D, or there is one piece, it is the whole.
  const at::Tensor& model() const { return model_; }
  c10::ArrayRef<Piece> pieces() const { return pieces_; }
  int64_t size() const { return size_; }

  // The range must lie inside.
  void copyRange(int64_t begin, int64_t end, char* to) const {
    const int64_t elementSize = model_.element_size();
    for (const Piece* piece = std::ranges::upper_bound(pieces_, begin, {}, &Piece::end);
         begin < end; ++piece) {
      const int64_t count = std::min(end, piece->end) - begin;
      if (count == 0) continue;
      std::memcpy(to, piece->data + (begin - piece->begin) * elementSize,
                  static_cast<size_t>(count * elementSize));
      to += count * elementSize;
      begin += count;
    }
  }

 private:
  at::Tensor model_;
  c10::SmallVector<Piece, 1> pieces_;
  int64_t size_ = 0;
};

}  // namespace recfuse
