// A request as one tensor for each dtype. That of int64 begins with a checksum of the layout, and
// the sizes of all inputs. pack.py is the client's side.
#pragma once

#include <map>

#include "tools/deploy/triton.h"

namespace recfuse {

inline constexpr const char* kHeadPack = "packed_int64";

class PackLayout {
 public:
  explicit PackLayout(const std::vector<Port>& inputs);

  // With what they would be in each sample.
  std::vector<Port> packs() const;
  // From a tensor for each input.
  Tensors pack(const Tensors& request) const;
  // TorchScript that checks the packs, and sets the variable i0, i1 and so on for each input.
  std::string unpackingCode() const;
  // The names and texts of the files that a client needs.
  std::map<std::string, std::string> clientFiles() const;

 private:
  const std::vector<Port>& inputs_;
  // By their names, so that another order of the samples gives the same layout.
  std::vector<size_t> order_;
  std::map<std::string, std::vector<size_t>> members_;
  std::string description_;
  int64_t checksum_ = 0;
};

}  // namespace recfuse
