#include "ops/rows/cpu/sequences/block_runner.h"

#include <cstring>

namespace recfuse::rows {
namespace {

constexpr int32_t kFirstGroup = 0;

}  // namespace

void copyStrided(const char* from, int64_t fromStride, char* to, int64_t toStride, int64_t count,
                 int64_t size) {
  // The compiler inlines a copy of constant size.
  const auto copy = [&](auto bytes) {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(to + i * toStride, from + i * fromStride, bytes);
  };
  size == 4   ? copy(std::integral_constant<size_t, 4>())
  : size == 8 ? copy(std::integral_constant<size_t, 8>())
              : copy(std::integral_constant<size_t, 1>());
}

BlockRunner::BlockRunner(const Expression& nodes, const Binding& binding, int64_t capacity,
                         Scratch& scratch)
    : nodes_(nodes), binding_(binding), planes_(nodes.size()) {
  // An odd number of lines, so that the rooms do not fight over the cache.
  const auto bytesOf = [&](const ExpressionNode& node) {
    return (capacity * sizeOf(node.type) / 128 * 2 + 3) * 64;
  };
  int64_t bytes = 0;
  for (const ExpressionNode& node : nodes) bytes += bytesOf(node);
  char* next = scratch.take<char>(bytes);
  for (const ExpressionNode& node : nodes)
    rooms_.push_back(std::exchange(next, next + bytesOf(node)));
}

char* BlockRunner::place(int node, int64_t rows, int64_t columns) {
  planes_[node] = {rooms_[node], rows > 1 ? columns * sizeOf(nodes_[node].type) : 0, columns == 1};
  return rooms_[node];
}

void BlockRunner::load(int node, const char* data, int64_t rowStride, int64_t columnStride) {
  const int64_t size = sizeOf(nodes_[node].type);
  planes_[node] = {data, rowStride, columnStride == 0};
  if (columnStride == 0 || columnStride == size) return;
  const int64_t rows = rowStride != 0 ? rows_ : 1;
  char* to = place(node, rows, columns_);
  for (int64_t row = 0; row < rows; ++row)
    copyStrided(data + row * rowStride, columnStride, to + row * columns_ * size, size, columns_,
                size);
}

RowJob BlockRunner::jobFor(int node, c10::ArrayRef<Plane> inputs, Number type, bool isWhole) {
  RowJob job;
  job.rows = isWhole ? rows_ : 1;
  job.width = isWhole ? columns_ : 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    job.in[i] = {inputs[i].data, inputs[i].rowStride, nullptr, &kFirstGroup, inputs[i].splat, type};
    if (inputs[i].rowStride != 0) job.rows = rows_;
    if (!inputs[i].splat) job.width = columns_;
  }
  job.groups = 1;
  job.type = nodes_[node].type;
  job.outStride = job.width * sizeOf(job.type);
  job.out = place(node, job.rows, job.width);
  return job;
}

Obstacle BlockRunner::compute(int node) {
  const ExpressionNode& own = nodes_[node];
  c10::SmallVector<Plane, 4> inputs;
  for (const int input : own.inputs) inputs.push_back(planes_[input]);
  const RowJob job = jobFor(node, inputs, nodes_[own.inputs[0]].type, false);
  if (own.kind == ExpressionNode::Kind::Cast)
    return convertElements(job, nullptr) ? nullptr : kBadCast;
  if (own.kind == ExpressionNode::Kind::Map) {
    own.type == Number::F32 ? mapFloats(job, own.operation) : mapIntegers(job, own.operation);
    return nullptr;
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    RowJob each{job.out + row * job.outStride, 4, job.width, 1, 1, Number::F32};
    each.in[0] = {inputs[0].data + row * inputs[0].rowStride, 8, nullptr, &kFirstGroup};
    if (!lookUpRows(each, rowsOf(binding_, own.table), nullptr)) return kBadId;
  }
  return nullptr;
}

float BlockRunner::softmax(int node) {
  Plane scores = planes_[nodes_[node].inputs[0]];
  // It may then work in place, which needs the same strides.
  const bool hasRoom = !scores.splat;
  if (scores.splat) {
    mapFloats(jobFor(node, {scores, scores}, Number::F32, true), Operation::Max);
    scores = planes_[node];
  }
  RowJob job = jobFor(node, scores, Number::F32, true);
  if (hasRoom) {
    job.outStride = paddedColumns(columns_) * 4;
    planes_[node].rowStride = rows_ > 1 ? job.outStride : 0;
  }
  return softmaxGroups(job, nodes_[node].kind == ExpressionNode::Kind::SafeSoftmax, hasRoom);
}

bool BlockRunner::isPositive(int node) const {
  const Plane& plane = planes_[node];
  int32_t others = 0;
  for (int64_t row = 0; row < (plane.rowStride != 0 ? rows_ : 1); ++row) {
    const float* from = plane.floats().data + row * plane.floats().stride;
    // With no branch, so that it is done in vectors.
    for (int64_t i = 0; i < (plane.splat ? 1 : columns_); ++i)
      others |= static_cast<int32_t>(!(from[i] > 0)) | static_cast<int32_t>(from[i] == INFINITY);
  }
  return others == 0;
}

void BlockRunner::keepLarger(int node, bool isFirst) {
  const Plane next = planes_[nodes_[node].inputs[0]];
  mapFloats(jobFor(node, {next, isFirst ? next : planes_[node]}, Number::F32, true),
            Operation::Max);
}

}  // namespace recfuse::rows
