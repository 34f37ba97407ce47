// The elements in which a model differs from a reference, and that no rounding has explained yet.
// Each is judged by itself, by what other runs of the reference give for that same element.
#pragma once

#include "runtime/compare/pairing.h"

namespace recfuse {

class Doubts {
 public:
  // The first of each pair is the reference.
  explicit Doubts(const std::vector<Pair>& pairs);

  // A float may be off by its last bit or two.
  void allowLastBits();
  // The tolerances of torch.testing, for a reference whose own answers vary.
  void allowUsualTolerances();
  // These two take pairs of the reference and another run of it.
  // From now on, a float is measured from whichever value between the two is nearest.
  void allowPrecise(const std::vector<Pair>& pairs);
  // An element may be what that run gave, and a float `reach` times as far off.
  void allowNoise(const std::vector<Pair>& pairs, double reach);

  bool empty() const { return doubts_.empty(); }
  // How many requests must run to reach all the doubts.
  size_t requestCount() const;
  std::vector<std::string> describe() const;

 private:
  struct Doubt {
    Pair pair;
    // For each element in doubt: its flat index, the two values, and how far off it still is.
    at::Tensor index;
    at::Tensor reference;
    at::Tensor value;
    at::Tensor excess;
  };

  // `test` returns the elements that are explained.
  void clear(const std::function<at::Tensor(Doubt&)>& test);
  void clearBy(const std::vector<Pair>& pairs,
               const std::function<at::Tensor(Doubt&, const at::Tensor& other)>& test);

  std::vector<Doubt> doubts_;
};

}  // namespace recfuse
