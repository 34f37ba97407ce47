#include "ops/rows/cpu/sequences/attention.h"

#include "ops/rows/cpu/sequences/block_runner.h"

namespace recfuse::rows {
namespace {

// A block has about this many scores, and a multiple of the rows in a tile of a product.
constexpr int64_t kBlockScores = 2048;
constexpr int64_t kTileQueries = 6;
constexpr int64_t kMostQueries = 24;
// For fewer queries, turning the keys around costs more than it saves.
constexpr int64_t kFewestForProduct = 4;

class Attention {
 public:
  explicit Attention(const AttentionJob& job)
      : job_(job),
        own_(*job.step.as<step::Attend>()),
        nodes_(own_.op.weights),
        all_{0, job.binding.sizeOf(own_.keys)},
        blockQueries_(std::clamp(kBlockScores / (job.keys.size() + 1) / kTileQueries * kTileQueries,
                                 2 * kTileQueries, kMostQueries)),
        runner_(nodes_, job.binding, blockQueries_ * paddedColumns(job.keys.size()), scratch_) {
    for (const ExpressionNode& node : nodes_) {
      const auto differs = [&](int input) { return isPerHead_[input]; };
      const int32_t* offsets = node.operand != kNone ? job.tracks[node.operand].offsets : nullptr;
      isPerHead_.push_back(
          node.kind == Kind::Dot || std::ranges::any_of(node.inputs, differs) ||
          (offsets != nullptr && std::count(offsets, offsets + heads(), *offsets) < heads()));
    }
    if (job.keys.size() > 0) packKeysAndValues();
  }

  Obstacle run() {
    for (int64_t first = job_.queries.start; first < job_.queries.end; first += blockQueries_) {
      const Window queries{first, std::min(first + blockQueries_, job_.queries.end)};
      Obstacle obstacle = runBlock(queries, visibleTo(queries));
      if (obstacle == kNeedsAll) obstacle = runBlock(queries, all_);
      if (obstacle != nullptr) return obstacle;
    }
    return nullptr;
  }

 private:
  using Kind = ExpressionNode::Kind;
  using Input = op::Attend::Input;

  int64_t heads() const { return job_.step.groups; }

  void packKeysAndValues() {
    const int64_t count = job_.keys.size();
    const int64_t width = job_.step.width;
    if (job_.queries.size() >= kFewestForProduct) {
      // The product reads whole vectors, from any key on.
      keyStride_ = paddedColumns(count) + kPaddedColumns;
      turnedKeys_ = scratch_.take<float>(heads() * own_.depth * keyStride_);
      std::fill_n(turnedKeys_, heads() * own_.depth * keyStride_, 0.0F);
      for (int64_t head = 0; head < heads(); ++head) {
        turnMatrix(job_.tracks[Input::Keys].rowsFrom(job_.keys.start, head), count, own_.depth,
                   turnedKeys_ + head * own_.depth * keyStride_, keyStride_);
      }
    }
    if (width % kPaddedColumns == 0) return;
    paddedValues_ = scratch_.take<float>(heads() * count * paddedColumns(width));
    std::fill_n(paddedValues_, heads() * count * paddedColumns(width), 0.0F);
    for (int64_t head = 0; head < heads(); ++head) {
      const FloatRows from = job_.tracks[Input::Values].rowsFrom(job_.keys.start, head);
      for (int64_t i = 0; i < count; ++i)
        std::copy_n(from.data + i * from.stride, width,
                    paddedValues_ + (head * count + i) * paddedColumns(width));
    }
  }

  Window visibleTo(const Window& queries) const {
    if (!job_.maySkip) return all_;
    Window keys = own_.op.hidesOutside ? job_.keys : all_;
    int64_t latest = 0;
    for (int64_t i = queries.start; own_.op.hidesLater && i < queries.end; ++i)
      latest = std::max(latest, *job_.tracks[Input::QueryPositions].at<int64_t>(i));
    if (own_.op.hidesLater && latest < keys.end) keys.end = latest + 1;
    return keys;
  }

  void dot(int node, const Window& queries, const Window& keys, int64_t head) {
    const Track& from = job_.tracks[Input::Queries];
    float* to = runner_.fill(node);
    if (turnedKeys_ != nullptr) {
      const float* turned =
          turnedKeys_ + head * own_.depth * keyStride_ + keys.start - job_.keys.start;
      return multiplyMatrices(MatrixJob{from.rowsFrom(queries.start, head),
                                        {turned, keyStride_},
                                        to,
                                        keys.size(),
                                        queries.size(),
                                        own_.depth,
                                        keys.size()});
    }
    for (int64_t i = queries.start; i < queries.end; ++i, to += keys.size()) {
      dotWithRows(from.at(i, head), job_.tracks[Input::Keys].rowsFrom(keys.start, head),
                  keys.size(), own_.depth, to, false);
    }
  }

  void load(int node, const Window& queries, const Window& keys, int64_t head) {
    const Track& track = job_.tracks[nodes_[node].operand];
    const auto [alongQueries, alongKeys] = own_.strides[nodes_[node].operand];
    if (!nodes_[node].isPair) {
      const bool hasKeys = alongKeys != 0;
      const Window& positions = hasKeys ? keys : queries;
      // Within its window, a mask is mostly one number, and then so is all that is made of it.
      const bool differs = (hasKeys || alongQueries != 0) && !track.isUniform(positions, head);
      const int64_t stride = differs ? track.stride : 0;
      return runner_.load(node, track.at<char>(positions.start, head),
                          alongQueries != 0 ? stride : 0, hasKeys ? stride : 0);
    }
    const int64_t size = track.elementSize;
    runner_.load(
        node,
        track.at<char>(0, head) + (queries.start * alongQueries + keys.start * alongKeys) * size,
        alongQueries * size, alongKeys * size);
  }

  void sumValues(const Window& queries, const Window& keys, int64_t head) const {
    const Track& result = job_.tracks.back();
    const int64_t width = job_.step.width;
    if (keys.size() == 0) {
      for (int64_t i = queries.start; i < queries.end; ++i)
        std::fill_n(result.at(i, head), width, 0.0F);
      return;
    }
    const int64_t skipped = head * job_.keys.size() + keys.start - job_.keys.start;
    const FloatRows values =
        paddedValues_ != nullptr
            ? FloatRows{paddedValues_ + skipped * paddedColumns(width), paddedColumns(width)}
            : job_.tracks[Input::Values].rowsFrom(keys.start, head);
    multiplyMatrices(MatrixJob{runner_[static_cast<int>(nodes_.size()) - 1].floats(), values,
                               result.at(queries.start, head), result.stride / 4, queries.size(),
                               keys.size(), width});
  }

  Obstacle runNode(int node, const Window& queries, const Window& keys, int64_t head) {
    const bool skips = keys.size() < all_.size();
    if (nodes_[node].isSoftmax()) {
      const float lowest = keys.size() > 0 ? runner_.softmax(node) : -INFINITY;
      return skips && !(lowest - own_.op.ceiling > op::kUnderflow) ? kNeedsAll : nullptr;
    }
    if (keys.size() == 0) return nullptr;
    if (!nodes_[node].inputs.empty()) return runner_.compute(node);
    nodes_[node].kind == Kind::Dot ? dot(node, queries, keys, head)
                                   : load(node, queries, keys, head);
    return nullptr;
  }

  Obstacle runBlock(const Window& queries, const Window& keys) {
    if (!job_.keys.holds(keys)) return kNeedsAll;
    runner_.startBlock(queries.size(), keys.size());
    for (int64_t head = 0; head < heads(); ++head) {
      for (int node = 0; node < std::ssize(nodes_); ++node) {
        if (head > 0 && !isPerHead_[node]) continue;
        if (const Obstacle obstacle = runNode(node, queries, keys, head)) return obstacle;
      }
      sumValues(queries, keys, head);
    }
    return nullptr;
  }

  const AttentionJob& job_;
  const step::Attend& own_;
  const Expression& nodes_;
  Window all_;
  int64_t blockQueries_;
  Scratch scratch_;
  BlockRunner runner_;
  c10::SmallVector<bool, 32> isPerHead_;
  float* turnedKeys_ = nullptr;
  int64_t keyStride_ = 0;
  float* paddedValues_ = nullptr;
};

}  // namespace

Obstacle attend(const AttentionJob& job) { return Attention(job).run(); }

}  // namespace recfuse::rows
