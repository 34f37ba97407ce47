// A program in the making.
//
// A tensor is described by where each element of one of its rows lies, so a view or a cat only
// rearranges those places. When a step needs them side by side, the registers that hold them are
// laid side by side, and the steps that wrote them write there in the first place.
#pragma once

#include <fmt/format.h>

#include <map>
#include <span>

#include "ops/rows/program.h"

namespace recfuse::rows {

// Why calls cannot be lowered.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Declined(otherwise);
}

inline constexpr int64_t kMaxRowElements = int64_t{1} << 18;

// A register in the upper half, and a column of it in the lower.
using Place = int64_t;
using Places = std::vector<Place>;
inline int registerOf(Place place) { return static_cast<int>(place >> 32); }

struct Rows {
  std::vector<Extent> sizes;
  // Its sizes are the fixed parts of those.
  at::Tensor places;

  int64_t rank() const { return std::ssize(sizes); }
  Places flat() const;
  // All the rows that its sizes span. Its elements may have fewer, if they are repeats.
  Domain domain() const;
};

Rows rowsAt(std::vector<Extent> sizes, const Places& places);
// Declines if the batch or an axis occurs twice.
Extent productOf(std::span<const Extent> sizes);
Domain join(Domain a, Domain b);

// One step writes it, unless it is only there to hold others.
struct DraftRegister : Register {
  int parent = -1;
  int64_t column = 0;  // in the parent
  int writer = -1;
};

// Its references count from any one of the registers that lie together.
struct DraftStep : Step {
  std::vector<std::vector<int>> reads;  // for each operand
};

struct Location {
  int root;
  int64_t column;

  auto operator<=>(const Location&) const = default;
};

class Draft {
 public:
  int addRegister(const Register& own);
  Places placesOf(int registerId) const;
  Rows rowsOf(int registerId, std::vector<Extent> sizes) const {
    return rowsAt(std::move(sizes), placesOf(registerId));
  }
  // For float32 or int64 elements.
  Rows literal(const at::Tensor& values);

  Location locate(Place place) const;
  Domain domainOf(const Places& places) const;
  Storage storageOf(const Rows& rows) const;
  // Whether each `width` of the places lie one after the other.
  bool areRuns(const Places& places, int64_t width) const;

  // The same values in one register, in any order.
  Places unite(const Places& places);
  // The same values one after the other, with these rows if they are given.
  Places adjoin(const Places& places, std::optional<Domain> domain = std::nullopt);
  // The same values in one register, in runs of `width`.
  Places inRuns(const Places& places, int64_t width);
  // Makes the register hold them.
  Places fill(int registerId, const Places& places);

  // Adds an operand of groups that start at every `width`-th of the places, which are united.
  void read(DraftStep& step, const Places& places, int64_t width, bool splat = false) const;
  // Returns the register of its result. That has the step's own rows, unless others are given.
  int add(DraftStep step, Storage storage, std::optional<Domain> domain = std::nullopt);
  // The step must have read them with a width of 1.
  int addCopy(DraftStep step);

  // `size` is what the request at hand has. Unless it is `fixed`, a number must give it.
  int addAxis(int64_t size, bool fixed);
  int64_t sizeOfAxis(int axis) const { return axisSizes_[axis]; }
  void fixAxis(int axis, int64_t size);
  // From now on, the two are one axis.
  void mergeAxes(int a, int b);
  Extent current(Extent extent) const;

  // Without its registers and steps.
  Program program;
  std::vector<DraftRegister> registers;
  std::vector<DraftStep> steps;

 private:
  std::vector<std::span<const Place>> segmentsOf(const Places& places) const;

  std::vector<int64_t> axisSizes_;
  std::vector<int> mergedInto_;
  std::map<std::pair<Domain, Places>, Places> adjoined_;
};

}  // namespace recfuse::rows
