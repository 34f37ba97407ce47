#include "ops/rows/cpu/sequences/scoring.h"

#include <ATen/Parallel.h>

#include <mutex>

#include "ops/rows/cpu/sequences/block_runner.h"
#include "ops/rows/cpu/sequences/shortlist.h"

namespace recfuse::rows {
namespace {

// Many queries share the lanes, and a block has a row for each item. Few take turns with a block of
// items that stays in the first cache, and have a row each.
constexpr int64_t kItemsForMany = kMostScores / kPanelQueries;
constexpr int64_t kFloatsForFew = 8192;
// Fewer floats of items than this are not worth another thread.
constexpr int64_t kGrainFloats = int64_t{1} << 18;

// One query, as the operands of the step have it.
class Query {
 public:
  Query(const ScoringJob& job, int64_t index)
      : tracks_(job.tracks.slice(index / job.step.groups * job.step.operands.size(),
                                 job.step.operands.size())),
        group_(index % job.step.groups * job.step.as<step::Best>()->interests) {}

  template <class T = float>
  T* at(size_t operand, int64_t position = 0, int64_t interest = 0) const {
    return tracks_[operand].at<T>(position, group_ + interest);
  }
  int64_t* result() const { return at<int64_t>(tracks_.size() - 1); }

 private:
  c10::ArrayRef<Track> tracks_;
  int64_t group_;
};

// Offers some of the items to some of the queries.
class Panel {
 public:
  Panel(const ScoringJob& job, c10::ArrayRef<Query> queries)
      : job_(job),
        own_(*job.step.as<step::Best>()),
        nodes_(own_.op.scores),
        queries_(queries),
        isWide_(own_.op.items && job.allQueries * 2 > panelShape().lanes),
        lanes_(isWide_ ? paddedColumns(std::ssize(queries)) : std::ssize(queries)),
        blockItems_(isWide_ || !own_.op.items
                        ? kItemsForMany * (kPanelQueries / paddedColumns(lanes_))
                        : paddedColumns(kFloatsForFew / (own_.depth + 15) + 1)),
        runner_(nodes_, job.binding, blockItems_ * lanes_, scratch_),
        found_(scratch_.take<int32_t>(kMostScores)) {
    const int64_t room = Shortlist::roomFor(job.step.width);
    auto* ranks = scratch_.take<uint64_t>(room * std::ssize(queries));
    for (int64_t i = 0; i < std::ssize(queries); ++i)
      lists.emplace_back(ranks + i * room, job.step.width);
    bars_.fill(INFINITY);
    std::fill_n(bars_.begin(), queries.size(), NAN);
    if (isWide_) turnQueries();
    if (own_.op.ifSeen) sortSeen();
  }

  Obstacle offer(int64_t start, int64_t end) {
    for (int64_t first = start; first < end; first += blockItems_) {
      const Window items{first, std::min(first + blockItems_, end)};
      if (!own_.op.items) {
        for (size_t i = 0; i < queries_.size(); ++i)
          collectForOne(i, queries_[i].at(op::Best::Queries, first), items);
      } else if (const Obstacle obstacle = score(items)) {
        return obstacle;
      }
    }
    return nullptr;
  }

  c10::SmallVector<Shortlist, kPanelQueries> lists;

 private:
  using Kind = ExpressionNode::Kind;

  void turnQueries() {
    turned_ = scratch_.take<float>(own_.interests * own_.depth * lanes_);
    std::fill_n(turned_, own_.interests * own_.depth * lanes_, 0.0F);
    for (int64_t row = 0; row < own_.interests * own_.depth; ++row) {
      for (size_t i = 0; i < queries_.size(); ++i)
        turned_[row * lanes_ + i] =
            queries_[i].at(op::Best::Queries, 0, row / own_.depth)[row % own_.depth];
    }
  }

  // Each is an item above its query, so that one list serves all.
  void sortSeen() {
    const int64_t count = own_.seenCount * std::ssize(queries_);
    seen_ = {scratch_.take<uint64_t>(count), static_cast<size_t>(count)};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t query = i / own_.seenCount;
      seen_[i] =
          *queries_[query].at<uint64_t>(op::Best::Seen, i % own_.seenCount) * kPanelQueries + query;
    }
    std::ranges::sort(seen_);
  }

  int64_t placeOf(int64_t query, int64_t item, const Window& items) const {
    return isWide_ ? (item - items.start) * lanes_ + query
                   : query * items.size() + item - items.start;
  }

  void dot(float* to, const Window& items, int64_t interest) const {
    const WeightMatrix& matrix = *own_.op.items;
    const int64_t stride = job_.binding.tensors[matrix.source]->stride(matrix.transposed ? 0 : 1);
    const FloatRows rows{reinterpret_cast<const float*>(job_.binding.data[matrix.source]) +
                             (own_.op.firstItem + items.start) * stride,
                         stride};
    if (isWide_) {
      return multiplyMatrices(MatrixJob{rows,
                                        {turned_ + interest * own_.depth * lanes_, lanes_},
                                        to,
                                        lanes_,
                                        items.size(),
                                        own_.depth,
                                        lanes_,
                                        interest == 0});
    }
    for (int64_t i = 0; i < lanes_; ++i) {
      dotWithRows(queries_[i].at(op::Best::Queries, 0, interest), rows, items.size(), own_.depth,
                  to + i * items.size(), i == 0 && interest == 0);
    }
  }

  void load(int node, const Window& items, int64_t interest) {
    const int operand = nodes_[node].operand;
    const int64_t stride = job_.tracks[operand].stride;
    const int64_t size = sizeOf(nodes_[node].type);
    const auto startOf = [&](const Query& query) {
      return query.at<char>(operand, items.start, interest);
    };
    const char* first = startOf(queries_[0]);
    if (std::ranges::all_of(queries_, [&](const Query& each) { return startOf(each) == first; }))
      return runner_.load(node, first, isWide_ ? stride : 0, isWide_ ? 0 : stride);
    char* to = runner_.fill<char>(node);
    const int64_t count = stride != 0 ? items.size() : 1;
    for (int64_t i = 0; i < lanes_; ++i) {
      copyStrided(startOf(queries_[std::min(i, std::ssize(queries_) - 1)]), stride,
                  to + i * (isWide_ ? 1 : count) * size, (isWide_ ? lanes_ : 1) * size, count,
                  size);
    }
    if (stride == 0) runner_.load(node, to, isWide_ ? 0 : size, isWide_ ? size : 0);
  }

  Obstacle score(const Window& items) {
    isWide_ ? runner_.startBlock(items.size(), lanes_) : runner_.startBlock(lanes_, items.size());
    const auto pooling = std::ranges::find(nodes_, Kind::BestInterest, &ExpressionNode::kind);
    for (int64_t interest = 0; interest < own_.interests; ++interest) {
      const bool isLast = interest + 1 == own_.interests;
      for (int node = 0; node < (isLast ? std::ssize(nodes_) : pooling - nodes_.begin() + 1);
           ++node) {
        switch (nodes_[node].kind) {
          case Kind::Dot: dot(runner_.fill(node), items, interest); break;
          case Kind::Operand: load(node, items, interest); break;
          case Kind::BestInterest: runner_.keepLarger(node, interest == 0); break;
          default:
            if (const Obstacle obstacle = runner_.compute(node)) return obstacle;
        }
      }
    }
    collect(runner_.fill(static_cast<int>(nodes_.size()) - 1), items);
    return nullptr;
  }

  void collect(float* scores, const Window& items) {
    for (; !seen_.empty() && seen_[0] / kPanelQueries < static_cast<uint64_t>(items.end);
         seen_ = seen_.subspan(1)) {
      const auto item = static_cast<int64_t>(seen_[0] / kPanelQueries);
      if (item >= items.start)
        scores[placeOf(static_cast<int64_t>(seen_[0] % kPanelQueries), item, items)] =
            *own_.op.ifSeen;
    }
    for (int64_t i = 0; !isWide_ && i < lanes_; ++i)
      collectForOne(i, scores + i * items.size(), items);
    if (!isWide_) return;
    const int64_t count = findOverBars(scores, items.size() * lanes_, bars_.data(), lanes_, found_);
    for (const uint32_t place : std::span(found_, count)) {
      const auto lanes = static_cast<uint32_t>(lanes_);
      const uint32_t query = place % lanes;
      if (query >= queries_.size()) continue;
      lists[query].add(scores[place], items.start + place / lanes);
      bars_[query] = lists[query].bar();
    }
  }

  void collectForOne(size_t query, const float* scores, const Window& items) {
    std::fill_n(bars_.begin(), kPaddedColumns, lists[query].bar());
    const int64_t count = findOverBars(scores, items.size(), bars_.data(), kPaddedColumns, found_);
    for (const int32_t place : std::span(found_, count))
      lists[query].add(scores[place], items.start + place);
  }

  const ScoringJob& job_;
  const step::Best& own_;
  const Expression& nodes_;
  c10::ArrayRef<Query> queries_;
  bool isWide_;
  int64_t lanes_;
  int64_t blockItems_;
  Scratch scratch_;
  BlockRunner runner_;
  int32_t* found_;
  alignas(64) std::array<float, kPanelQueries> bars_{};
  float* turned_ = nullptr;
  std::span<uint64_t> seen_;
};

// Each thread has a part of the items.
Obstacle chooseInParts(const ScoringJob& job, c10::ArrayRef<Query> queries, int64_t grain) {
  const int64_t room = Shortlist::roomFor(job.step.width);
  std::vector<uint64_t> ranks(room * queries.size());
  std::vector<Shortlist> lists;
  for (size_t i = 0; i < queries.size(); ++i) lists.emplace_back(&ranks[i * room], job.step.width);
  std::mutex merging;
  Obstacle obstacle = nullptr;
  at::parallel_for(0, job.step.as<step::Best>()->op.itemCount, grain,
                   [&](int64_t start, int64_t end) {
                     Panel panel(job, queries);
                     const Obstacle own = panel.offer(start, end);
                     const std::scoped_lock lock(merging);
                     if (own != nullptr) obstacle = own;
                     for (size_t i = 0; i < queries.size(); ++i) {
                       for (const uint64_t rank : panel.lists[i].best()) lists[i].addRank(rank);
                     }
                   });
  for (size_t i = 0; i < queries.size(); ++i) lists[i].write(queries[i].result());
  return obstacle;
}

Obstacle chooseFor(const ScoringJob& job, c10::ArrayRef<Query> queries) {
  const step::Best& own = *job.step.as<step::Best>();
  const int64_t grain = own.op.items ? kGrainFloats / own.depth + 1 : kGrainFloats;
  if (own.op.itemCount >= 2 * grain && at::get_num_threads() > 1 && !at::in_parallel_region())
    return chooseInParts(job, queries, grain);
  Panel panel(job, queries);
  const Obstacle obstacle = panel.offer(0, own.op.itemCount);
  for (size_t i = 0; i < queries.size(); ++i) panel.lists[i].write(queries[i].result());
  return obstacle;
}

}  // namespace

Obstacle chooseBest(const ScoringJob& job) {
  const int64_t count = std::ssize(job.tracks) / std::ssize(job.step.operands) * job.step.groups;
  for (int64_t first = 0; first < count; first += kPanelQueries) {
    c10::SmallVector<Query, kPanelQueries> queries;
    for (int64_t i = first; i < std::min(first + kPanelQueries, count); ++i)
      queries.emplace_back(job, i);
    if (const Obstacle obstacle = chooseFor(job, queries)) return obstacle;
  }
  return nullptr;
}

}  // namespace recfuse::rows
