// The table of what each op does. An op has one row, and an op with none may do anything: write to
// all that it is given, return it, and raise. Only torch's public ops need no row, since their
// schemas serve as one.
#pragma once

#include "passes/rules/call.h"

namespace recfuse {

using Traits = uint32_t;
enum Trait : uint32_t {
  // It has no usable schema, and only builds or takes apart its inputs.
  kStructural = 1U << 0,
  // Its result is a window on its first input, or an item of it. It reads no element.
  kView = 1U << 1,
  // It reads the sizes, dtype or device of tensors, and no element.
  kMeasures = 1U << 2,
  // Its write may change sizes or strides.
  kReshapes = 1U << 3,
  // It writes only to mend bad ids and offsets and to count them, and changes no size.
  kRepairs = 1U << 4,
  // Its result depends on strides, an address or an identity.
  kReadsLayout = 1U << 5,
  // It refuses some strides.
  kNeedsStrides = 1U << 6,
  // It reads the state of the process.
  kAmbient = 1U << 7,
  // Its result tells where the model runs, or depends on that.
  kAsksDevice = 1U << 8,
  // Its result is on the CPU, or on a GPU, wherever its inputs are.
  kToHost = 1U << 9,
  kToGpu = 1U << 10,
  // Unless told a dtype, it makes int64 of all integers.
  kWidensIntegers = 1U << 11,
  // Its functions also serve calls whose first input is no tensor. Others are not asked of those.
  kAnyFirstInput = 1U << 12,
  // Its first input comes to share the memory of the others.
  kTakesMemory = 1U << 13,
  // Its input 1 is a matrix with a row for each output, and its input 2 a bias.
  kLayer = 1U << 14,
  // It takes only floats.
  kNeedsFloats = 1U << 15,
  // It works in place, and its form without the underscore gives the same: always, or for floats.
  kHasPlainForm = 1U << 16,
  kHasPlainFormForFloats = 1U << 17,
  // A last result of int64 holds places in its first input, which it picks by order along `dim`.
  kRanks = 1U << 18,
  // It is pointwise, and its result may be a small difference of terms as large as its first input.
  kCancels = 1U << 19,
  // Static Runtime's kernel for it may round in another way than the interpreter's.
  kStaticRounds = 1U << 20,
  // Its dtype is as its rule says only without autocast.
  kAutocasts = 1U << 21,
};

// A missing function knows nothing, or defers to the schema. A function describes a call that did
// not raise. For an op with a `length`, it describes an item of the list.
struct Rule {
  Traits traits = 0;
  // Whether it writes to that input, though its schema does not say so.
  bool (*writes)(Node* node, size_t input) = nullptr;
  // Whether a result may share memory with that input, or hold parts of it.
  bool (*returns)(Node* node, size_t input) = nullptr;
  std::optional<Shape> (*shape)(const Call& call) = nullptr;
  std::optional<Dtype> (*dtype)(const Call& call) = nullptr;
  bool (*contiguous)(const Call& call) = nullptr;
  // Of the list that it returns.
  std::optional<int64_t> (*length)(const Call& call) = nullptr;
  // It cannot raise.
  bool (*safe)(const Call& call) = nullptr;
  // The overloads whose kernels in Static Runtime give the interpreter's answer, or raise.
  // test/runtime/test_engines.py reads these, and tries each with every dtype and layout. Among the
  // others, stack garbles a strided input, div drops precision, diff crashes on an empty tensor,
  // and clamp with tensors for bounds does not promote. to.prim_dtype can crash torch itself.
  std::vector<std::string_view> vetted;
  // Whether this call of a vetted overload is an exception.
  bool (*unvetted)(const Node* node) = nullptr;
};

struct RuleRow {
  std::vector<std::string> ops;
  Rule rule;
};

// Defining one adds its rows to the table.
struct RuleRows {
  RuleRows(std::initializer_list<RuleRow> rows);
};

// The names of one of our ops in all its forms.
std::vector<std::string> fusedNames(std::string_view family);

// Null for an op that may do anything.
const Rule* ruleOf(const Node* node);
RECFUSE_API bool hasTrait(c10::Symbol op, Traits anyOf);
inline bool hasTrait(const Node* node, Traits anyOf) { return hasTrait(node->kind(), anyOf); }

// For rows.
inline bool noInput(Node* /*node*/, size_t /*input*/) { return false; }
inline bool firstInput(Node* /*node*/, size_t input) { return input == 0; }
inline bool anyInput(Node* /*node*/, size_t /*input*/) { return true; }
inline bool always(const Call& /*call*/) { return true; }
inline std::optional<Shape> shapeOfFirst(const Call& call) { return call.shape(0); }
inline std::optional<Dtype> dtypeOfFirst(const Call& call) { return call.dtype(0); }
inline bool firstIsContiguous(const Call& call) { return call.facts.isContiguous(call.input(0)); }
// For an op with torch's pointwise tag.
std::optional<Shape> pointwiseShape(const Call& call);

// Ops that several rules and passes tell apart.
bool isSplit(const Node* node);
bool isCat(const Node* node);
bool isFbgemmScan(const Node* node);
bool isPooledPermute(const Node* node);
bool isJaggedPermute(const Node* node);
bool isTableBatchedLookup(const Node* node);

}  // namespace recfuse
