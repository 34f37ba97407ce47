#include "ops/rows/cpu/sequences/scoring.h"

#include <ATen/Parallel.h>

#include <mutex>

#include "ops/core/tensors.h"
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

bool sharesLanes(const ScoringJob& job) { return job.allQueries * 2 > panelShape().lanes; }

ItemRows itemsOf(const ScoringJob& job) {
  const step::Best& own = *job.step.as<step::Best>();
  const WeightMatrix& matrix = *own.op.items;
  const int64_t stride = job.binding.tensors[matrix.source]->stride(matrix.transposed ? 0 : 1);
  return {
      reinterpret_cast<const float*>(job.binding.data[matrix.source]) + own.op.firstItem * stride,
      stride, own.op.itemCount, own.depth};
}

// Offers some of the items to some of the queries.
class Panel {
 public:
  // `codes` are those of the items, or null.
  Panel(const ScoringJob& job, c10::ArrayRef<Query> queries, const char* codes)
      : job_(job),
        own_(*job.step.as<step::Best>()),
        nodes_(own_.op.scores),
        queries_(queries),
        items_(own_.op.items ? itemsOf(job) : ItemRows{}),
        isWide_(own_.op.items && sharesLanes(job)),
        lanes_(isWide_ ? paddedColumns(std::ssize(queries)) : std::ssize(queries)),
        blockItems_(isWide_ || !own_.op.items
                        ? kItemsForMany * (kPanelQueries / paddedColumns(lanes_))
                        : paddedColumns(
                              kFloatsForFew * (codes != nullptr ? 3 : 1) / (own_.depth + 15) + 1)),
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
    if (codes != nullptr) encodeQueries(codes);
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

  void encodeQueries(const char* codes) {
    const int64_t count = lanes_ * own_.interests;
    auto* levels = scratch_.take<int8_t>(count * (own_.depth + 3));
    for (int64_t i = 0; i < count; ++i, levels += own_.depth + 3) {
      const auto code = encodeQuery(queries_[i % lanes_].at(op::Best::Queries, 0, i / lanes_),
                                    own_.depth, levels);
      if (!code) return;
      queryCodes_.push_back(*code);
    }
    codes_ = codes;
    bounds_ = scratch_.take<float>(count * blockItems_);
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
    const FloatRows rows{items_.first + items.start * items_.stride, items_.stride};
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

  // `fillDots` takes a place and an interest.
  template <class Fill>
  Obstacle computeScores(const Window& items, const Fill& fillDots) {
    isWide_ ? runner_.startBlock(items.size(), lanes_) : runner_.startBlock(lanes_, items.size());
    const auto pooling = std::ranges::find(nodes_, Kind::BestInterest, &ExpressionNode::kind);
    for (int64_t interest = 0; interest < own_.interests; ++interest) {
      const bool isLast = interest + 1 == own_.interests;
      for (int node = 0; node < (isLast ? std::ssize(nodes_) : pooling - nodes_.begin() + 1);
           ++node) {
        switch (nodes_[node].kind) {
          case Kind::Dot: fillDots(runner_.fill(node), interest); break;
          case Kind::Operand: load(node, items, interest); break;
          case Kind::BestInterest: runner_.keepLarger(node, interest == 0); break;
          default:
            if (const Obstacle obstacle = runner_.compute(node)) return obstacle;
        }
        if (codes_ != nullptr && std::ranges::count(*own_.op.risesIfPositive, node) > 0)
          rises_ = rises_ && runner_.isPositive(node);
      }
    }
    return nullptr;
  }
  float* scores() { return runner_.fill(static_cast<int>(nodes_.size()) - 1); }
  float* boundsOf(int64_t query, int64_t interest) const {
    return bounds_ + (interest * lanes_ + query) * blockItems_;
  }

  // Where the score of a bound is over the bar, the dot product takes the place of the bound.
  void refine(const Window& items) {
    for (int64_t i = 0; i < lanes_; ++i) {
      const auto places = overBar(i, scores() + i * items.size(), items);
      const auto rowAt = [&](int64_t place) {
        return items_.first + (items.start + place) * items_.stride;
      };
      for (const int32_t place : places) {
        for (int64_t at = 0; at < own_.depth; at += kPaddedColumns)
          __builtin_prefetch(rowAt(place) + at);
      }
      for (const int32_t place : places) {
        for (int64_t interest = 0; interest < own_.interests; ++interest) {
          dotWithRows(queries_[i].at(op::Best::Queries, 0, interest), FloatRows{rowAt(place), 0}, 1,
                      own_.depth, boundsOf(i, interest) + place, false);
        }
      }
    }
  }

  Obstacle score(const Window& items) {
    const auto exactly = [&](float* to, int64_t interest) { dot(to, items, interest); };
    const auto fromBounds = [&](float* to, int64_t interest) {
      for (int64_t i = 0; i < lanes_; ++i)
        std::copy_n(boundsOf(i, interest), items.size(), to + i * items.size());
    };
    const auto hasBar = [](const Shortlist& list) { return !std::isnan(list.bar()); };
    rises_ = codes_ != nullptr && std::ranges::all_of(lists, hasBar);
    for (int64_t i = 0; rises_ && i < std::ssize(queryCodes_); ++i) {
      boundDots(queryCodes_[i], codes_ + items.start * bytesOfCodes(own_.depth), items.size(),
                own_.depth, bounds_ + i * blockItems_);
    }
    if (rises_ && computeScores(items, fromBounds) == nullptr && rises_) refine(items);
    const Obstacle obstacle =
        rises_ ? computeScores(items, fromBounds) : computeScores(items, exactly);
    if (obstacle == nullptr) collect(scores(), items);
    return obstacle;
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

  std::span<const int32_t> overBar(size_t query, const float* scores, const Window& items) {
    std::fill_n(bars_.begin(), kPaddedColumns, lists[query].bar());
    return {found_, static_cast<size_t>(
                        findOverBars(scores, items.size(), bars_.data(), kPaddedColumns, found_))};
  }

  void collectForOne(size_t query, const float* scores, const Window& items) {
    for (const int32_t place : overBar(query, scores, items))
      lists[query].add(scores[place], items.start + place);
  }

  const ScoringJob& job_;
  const step::Best& own_;
  const Expression& nodes_;
  c10::ArrayRef<Query> queries_;
  ItemRows items_;
  bool isWide_;
  int64_t lanes_;
  int64_t blockItems_;
  Scratch scratch_;
  BlockRunner runner_;
  int32_t* found_;
  alignas(64) std::array<float, kPanelQueries> bars_{};
  float* turned_ = nullptr;
  std::span<uint64_t> seen_;
  const char* codes_ = nullptr;
  // For each interest and each query.
  c10::SmallVector<QueryCode, 8> queryCodes_;
  float* bounds_ = nullptr;
  // Whether the scores of the block at hand rise with their dot products.
  bool rises_ = false;
};

// Each thread has a part of the items, which starts with a block of their codes.
Obstacle chooseInParts(const ScoringJob& job, c10::ArrayRef<Query> queries, const char* codes,
                       int64_t grain) {
  const int64_t items = job.step.as<step::Best>()->op.itemCount;
  const int64_t room = Shortlist::roomFor(job.step.width);
  std::vector<uint64_t> ranks(room * queries.size());
  std::vector<Shortlist> lists;
  for (size_t i = 0; i < queries.size(); ++i) lists.emplace_back(&ranks[i * room], job.step.width);
  std::mutex merging;
  Obstacle obstacle = nullptr;
  at::parallel_for(0, items, grain, [&](int64_t start, int64_t end) {
    Panel panel(job, queries, codes);
    const Obstacle own = panel.offer(paddedColumns(start), std::min(paddedColumns(end), items));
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
  const at::Tensor kept =
      own.op.risesIfPositive && !sharesLanes(job)
          ? job.itemCodes.of(*job.binding.tensors[own.op.items->source], itemsOf(job))
          : at::Tensor();
  const char* codes = kept.defined() ? bytesOf(kept) : nullptr;
  const int64_t grain = own.op.items ? kGrainFloats / own.depth + 1 : kGrainFloats;
  if (own.op.itemCount >= 2 * grain && at::get_num_threads() > 1 && !at::in_parallel_region())
    return chooseInParts(job, queries, codes, grain);
  Panel panel(job, queries, codes);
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
