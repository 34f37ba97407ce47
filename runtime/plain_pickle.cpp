#include "runtime/plain_pickle.h"

#include <fmt/ranges.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include <set>
#include <unordered_map>

#include "passes/report.h"

namespace recfuse {
namespace {

using Op = torch::jit::PickleOpCode;

struct Instruction {
  Op op;
  // All of it, and what follows the opcode and any length.
  std::string_view bytes;
  std::string_view operand;
};

uint32_t numberIn(std::string_view littleEndian) {
  uint32_t number = 0;
  littleEndian.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

// Reads protocol 2. A memoized class comes as a GLOBAL each time, so any use can be dropped.
class Reader {
 public:
  explicit Reader(std::string_view pickle) : rest_(pickle) {}

  Instruction next() {
    const Instruction read = take();
    if (read.op == Op::GLOBAL && (isNext(Op::BINPUT) || isNext(Op::LONG_BINPUT)))
      classes_.insert_or_assign(numberIn(take().operand), read);
    if (read.op != Op::BINGET && read.op != Op::LONG_BINGET) return read;
    const auto found = classes_.find(numberIn(read.operand));
    return found == classes_.end() ? read : found->second;
  }

 private:
  bool isNext(Op op) const { return rest_.starts_with(static_cast<char>(op)); }

  // The sizes of the next instruction's length field, and of its operand.
  std::pair<size_t, size_t> layout() const {
    switch (static_cast<Op>(rest_.at(0))) {
      case Op::PROTO:
      case Op::BININT1:
      case Op::BINGET:
      case Op::BINPUT: return {0, 1};
      case Op::BININT2: return {0, 2};
      case Op::BININT:
      case Op::LONG_BINGET:
      case Op::LONG_BINPUT: return {0, 4};
      case Op::BINFLOAT: return {0, 8};
      case Op::LONG1: return {1, numberIn(rest_.substr(1, 1))};
      case Op::LONG4:
      case Op::BINUNICODE: return {4, numberIn(rest_.substr(1, 4))};
      case Op::GLOBAL: return {0, std::min(rest_.find('\n', rest_.find('\n') + 1), rest_.size())};
      default: return {0, 0};
    }
  }

  Instruction take() {
    const auto [field, size] = rest_.empty() ? std::pair<size_t, size_t>() : layout();
    if (1 + field + size > rest_.size()) throw Error("is damaged. Save the requests again.");
    const std::string_view bytes = rest_.substr(0, 1 + field + size);
    rest_.remove_prefix(bytes.size());
    return {static_cast<Op>(bytes[0]), bytes, bytes.substr(1 + field)};
  }

  std::string_view rest_;
  std::unordered_map<uint32_t, Instruction> classes_;
};

std::string inEightBytes(std::string_view digits) {
  if (digits.size() > sizeof(int64_t))
    throw Error("holds an integer past the int64 that a model takes. Save it as one, or a float.");
  std::string padded(digits);
  padded.resize(sizeof(int64_t), !digits.empty() && (digits.back() & 0x80) != 0 ? '\xff' : '\0');
  return std::string{static_cast<char>(Op::LONG1), sizeof(int64_t)} + padded;
}

bool isKnownToTorch(std::string_view name) {
  static const std::set<std::string_view> kModules{"torch", "torch._utils", "torch._tensor",
                                                   "torch.jit._pickle", "torch.serialization"};
  return kModules.contains(name.substr(0, name.rfind('.')));
}

[[noreturn]] void refuseClasses(const std::set<std::string>& names) {
  throw Error(fmt::format(
      "is not a file of requests, since it holds an object of {:.200}. Save plain tensors, lists, "
      "dicts, tuples, numbers and strings, or give the objects to recfuse in Python.",
      fmt::format("{}", fmt::join(names, " or "))));
}

}  // namespace

std::string plainPickle(std::string_view pickle) {
  Reader reader(pickle);
  std::string plain;
  // Classes whose instances are under construction. Only a named tuple's ends in NEWOBJ.
  std::vector<std::string> open;
  std::set<std::string> suspects;
  for (Op last = Op::PROTO; last != Op::STOP;) {
    const auto [op, bytes, operand] = reader.next();
    if (op == Op::PROTO && numberIn(operand) != 2) {
      throw Error(fmt::format("was saved with pickle_protocol={}. Save it without that argument.",
                              numberIn(operand)));
    }
    if (op == Op::GLOBAL) {
      std::string name(operand.substr(0, operand.size() - 1));
      std::ranges::replace(name, '\n', '.');
      if (name.starts_with("numpy.")) {
        throw Error(
            "holds a numpy value. Convert arrays with torch.from_numpy, and scalars with .item().");
      }
      if (name == "collections.OrderedDict" || name == "collections.defaultdict") {
        // Its items follow the call that makes it.
        while (reader.next().op != Op::REDUCE) continue;
        plain += static_cast<char>(Op::EMPTY_DICT);
      } else if (isKnownToTorch(name)) {
        plain += bytes;
      } else {
        suspects.insert(open.emplace_back(std::move(name)));
      }
    } else if (op == Op::NEWOBJ && !open.empty()) {
      if (last == Op::EMPTY_TUPLE) refuseClasses({open.back()});
      open.pop_back();
    } else if (op == Op::BUILD && suspects.empty()) {
      throw Error("is a state_dict or the like, and not a file of requests. Check the path.");
    } else {
      plain += op == Op::LONG1 || op == Op::LONG4 ? inEightBytes(operand) : bytes;
    }
    last = op;
  }
  if (!open.empty()) refuseClasses(suspects);
  return plain;
}

}  // namespace recfuse
