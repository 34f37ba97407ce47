// GRUs and LSTMs: stacked, in one direction or both, over padded or packed histories.
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

class RecurrenceImporter {
 public:
  // The starting states are one for a GRU, and two for an LSTM.
  RecurrenceImporter(const Call& call, std::vector<Tracked> starts)
      : call_(call),
        to_(call.to),
        starts_(std::move(starts)),
        directions_(call.setting("bidirectional") != 0 ? 2 : 1),
        isBatchFirst_(call.setting("batch_first") != 0),
        ends_(starts_.size()) {}

  // The output, and then the last states.
  Results run(const Tracked* lengths) {
    const auto layers = static_cast<int64_t>(call_.setting("num_layers"));
    const auto& weights = *call_.given("params")->as<std::vector<Tracked>>();
    const int64_t each = call_.setting("has_biases") != 0 ? 4 : 2;
    require(std::ssize(weights) == layers * directions_ * each, "it projects its state");
    View view = call_.floats(call_[0]);
    require(view.rank() == 3, "it has no batch");
    if (!isBatchFirst_) view = to_.transposed(view, 0, 1);
    view = to_.merged(view, 1);
    to_.sizes.forbidZero(view.sizes[1]);
    lengths_ = lengths != nullptr ? checkedLengths(*lengths, view) : to_.valueOfSize(view.sizes[1]);
    isPacked_ = lengths != nullptr;
    for (int64_t layer = 0; layer < layers; ++layer) {
      std::vector<View> outputs;
      for (int64_t i = layer * directions_; i < (layer + 1) * directions_; ++i)
        outputs.push_back(scan(view, c10::ArrayRef(weights).slice(i * each, each), i));
      view = to_.concatenated(outputs, 2);
    }
    if (isPacked_) {
      const View isReal =
          call_.map(Operation::Less, positionsAlong(call_, view.sizes[1], 1, 3), lengths_);
      view = call_.map(Operation::Where, to_.converted(isReal, Number::F32), view,
                       call_.setting("padding_value"));
    }
    std::vector<Tracked> results{{{}, isBatchFirst_ ? view : to_.transposed(view, 0, 1)}};
    for (const std::vector<View>& states : ends_)
      results.push_back({{}, to_.transposed(to_.concatenated(states, 1), 0, 1)});
    return results;
  }

 private:
  View checkedLengths(const Tracked& given, const View& view) const {
    const View lengths = to_.converted(to_.viewOf(given), Number::I64);
    require(lengths.rank() == 1, "its lengths are no vector");
    to_.sizes.equate(lengths.sizes[0], view.sizes[0]);
    to_.sizes.forbidZero(view.sizes[0]);
    const Tracked& padded = *call_.given("total_length");
    if (!padded.isKnown() || padded.twin.toInt() >= 0)
      to_.sizes.equate(call_.size(padded), view.sizes[1]);
    checkRange(call_, lengths, 1, {to_.sizes.sum({{1, view.sizes[1][0]}, {1, {1}}})});
    return to_.unsqueezed(to_.unsqueezed(lengths, 1), 1);
  }

  View startOf(int64_t index, const Extent& rows, int64_t width) const {
    const auto parts = c10::fmap(starts_, [&](const Tracked& start) {
      View view = to_.merged(to_.transposed(call_.floats(start), 0, 1), 1);
      to_.sizes.fix(view.sizes[1][0]);
      to_.sizes.equate(view.sizes[0], rows);
      view = to_.merged(to_.sliced(view, 1, {index}, {1}), 2);
      to_.sizes.equate(view.sizes[2], {{width}});
      return view;
    });
    return to_.concatenated(parts, 2);
  }

  // `weights` are those of one layer in one direction.
  View scan(const View& view, c10::ArrayRef<Tracked> weights, int64_t index) {
    const bool hasBiases = weights.size() > 2;
    const bool reversed = index % directions_ == 1;
    const int64_t width = weights[1].tensor().size(1);
    require(to_.packable(weights[1]).has_value(), "the model writes to its weights");
    const View gates = layerOf(call_, view, weights[0], hasBiases ? &weights[2] : nullptr);
    std::array inputs{gates, hasBiases ? call_.floats(weights[3]) : to_.number(0),
                      startOf(index, view.sizes[0], width), lengths_};
    std::vector<Extent> sizes = to_.align(inputs, 2);
    sizes[2] = inputs[op::Recur::Start].sizes[2];
    const View states =
        to_.add(op::Recur{{*to_.packable(weights[1]), true}, starts_.size() > 1, reversed},
                c10::fmap(inputs, [](const View& each) { return each.value; }), Number::F32, sizes);
    const View last = lastOf(states, reversed);
    for (int64_t i = 0; i < std::ssize(ends_); ++i)
      ends_[i].push_back(to_.sliced(last, 2, {i * width}, {width}));
    return to_.sliced(states, 2, {0}, {width});
  }

  View lastOf(const View& states, bool reversed) const {
    if (reversed) return to_.sliced(states, 1, {0}, {1});
    if (!isPacked_)
      return to_.sliced(states, 1, to_.sizes.sum({{1, states.sizes[1][0]}, {1, {-1}}}), {1});
    return takenFrom(
        call_, states, 1,
        call_.map(Operation::Sub, lengths_, to_.operand(Tracked::known(1), c10::kLong)));
  }

  const Call& call_;
  Importer& to_;
  std::vector<Tracked> starts_;
  int64_t directions_;
  bool isBatchFirst_;
  bool isPacked_ = false;
  View lengths_;
  // For each kind of state, that of each layer and direction.
  std::vector<std::vector<View>> ends_;
};

Results importRecurrence(Call& call) {
  require(call.given("batch_sizes") == nullptr, "its histories are packed in another way");
  require(call.setting("train") == 0 || call.setting("dropout") == 0, "it drops out");
  const Tracked& start = *call.given("hx");
  const auto* several = start.as<std::vector<Tracked>>();
  require(call.given("params")->as<std::vector<Tracked>>() != nullptr, "an argument is no list");
  return RecurrenceImporter(call, several != nullptr ? *several : std::vector{start})
      .run(call.given("lengths"));
}

const OpRows kRecurrenceRows{
    {{"gru", "lstm"}, {importRecurrence, kMultiplies}},
    {{"recfuse::packed_gru", "recfuse::packed_lstm"},
     {importRecurrence, kMultiplies | kTakesLengths}},
};

}  // namespace
}  // namespace recfuse::rows
