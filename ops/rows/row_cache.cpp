#include "ops/rows/row_cache.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <shared_mutex>

#include "ops/rows/binding.h"

namespace recfuse::rows {
namespace {

at::Tensor packMatrix(const Pack& pack, const at::Tensor& weight) {
  const at::Tensor given =
      pack.transposed ? weight.flatten(1).t() : weight.reshape({weight.size(0), -1});
  const int64_t width = given.size(1);
  at::Tensor matrix = given;
  if (!pack.terms.empty()) {
    const auto field = [&](int64_t Pack::Term::* member) {
      return at::tensor(
          c10::fmap(pack.terms, [&](const Pack::Term& term) { return term.*member; }));
    };
    matrix = at::zeros({pack.depth, width}, c10::kFloat)
                 .index_add_(0, field(&Pack::Term::row),
                             given.index_select(0, field(&Pack::Term::from))
                                 .mul_(field(&Pack::Term::sign).unsqueeze(1)));
  }
  if (width < kNarrowProduct) return matrix.t().clone(c10::MemoryFormat::Contiguous);
  const PanelShape shape = panelShape();
  const int64_t panels = shape.countFor(width);
  at::Tensor packed = emptyOnCpu({shape.startOf(panels, width) * pack.depth}, c10::kFloat).zero_();
  int64_t offset = 0;
  for (const at::Tensor& block : matrix.split(kDepthBlock)) {
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t start = shape.startOf(panel, width);
      const int64_t end = shape.startOf(panel + 1, width);
      const at::Tensor columns = block.slice(1, start, end);
      packed.as_strided(columns.sizes(), {end - start, 1}, offset).copy_(columns);
      offset += (end - start) * block.size(0);
    }
  }
  return packed;
}

at::Tensor makePack(const Pack& pack, const SourceValues& values) {
  const auto source = [&](size_t i) { return values[pack.sources[i]].toTensor(); };
  if (pack.kind == Pack::Kind::Matrix) return packMatrix(pack, source(0));
  at::Tensor scale = source(3).add(pack.epsilon).sqrt().reciprocal().contiguous();
  if (pack.sources[0] >= 0) scale.mul_(source(0));
  if (pack.kind == Pack::Kind::Scale) return scale;
  scale.mul_(source(2)).neg_();
  return pack.sources[1] >= 0 ? scale.add_(source(1)) : scale;
}

// Programs for other signatures mostly pack the same.
std::string keyOfPack(const Pack& pack, const SourceValues& values) {
  PlanWriter key(static_cast<int64_t>(cpu::simd()));
  key.choice(pack.kind).flag(pack.transposed).integer(std::bit_cast<int64_t>(pack.epsilon));
  for (const int source : pack.sources) key.count(source >= 0 ? values.source(source).index : 0);
  for (const Pack::Term& term : pack.terms)
    key.integer(term.row).integer(term.from * 4 + term.sign);
  return key.str();
}

class PackCache {
 public:
  const std::vector<at::Tensor>* get(const Program& program, uint64_t programId,
                                     const SourceValues& values) {
    const std::pair key(programId, cpu::simd());
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = programs_.find(key); found != programs_.end())
        return found->second ? &*found->second : nullptr;
    }
    const std::scoped_lock lock(mutex_);
    const auto& packs = programs_.try_emplace(key, make(program, values)).first->second;
    return packs ? &*packs : nullptr;
  }

 private:
  std::optional<std::vector<at::Tensor>> make(const Program& program, const SourceValues& values) {
    for (const ExpectedTensor& expected : program.tensors) {
      if (values.source(expected.source).kind == Source::Kind::PackedWeight &&
          !fits(expected, values[expected.source].toTensor()))
        return std::nullopt;
    }
    const c10::InferenceMode inference;
    const at::RecordFunctionGuard unrecorded(false);
    for (const Distribution& each : program.distributions) {
      if (!each.roundsAsBefore(values[each.source].toTensor())) return std::nullopt;
    }
    return c10::fmap(program.packs, [&](const Pack& pack) {
      at::Tensor& packed = packs_[keyOfPack(pack, values)];
      if (!packed.defined()) packed = makePack(pack, values);
      return packed;
    });
  }

  std::shared_mutex mutex_;
  std::map<std::string, at::Tensor> packs_;
  std::map<std::pair<uint64_t, cpu::Simd>, std::optional<std::vector<at::Tensor>>> programs_;
};

void deletePackCache(void* cache) { delete static_cast<PackCache*>(cache); }

at::Tensor makePackCache(at::TensorList weights) {
  TORCH_CHECK(!weights.empty(), "recfuse::row_cache: there are no weights");
  if (!weights[0].is_cpu())
    return at::empty({0}, at::dtype(c10::kByte).device(weights[0].device()));
  return at::for_blob(nullptr, {0})
      .context(new PackCache(), deletePackCache)
      .options(at::dtype(c10::kByte).device(c10::kCPU))
      .target_device(c10::kCPU)
      .make_tensor();
}

}  // namespace

const std::vector<at::Tensor>* packsFor(const at::Tensor& cache, const Program& program,
                                        uint64_t programId, const SourceValues& values) {
  auto* packs = cache.has_storage()
                    ? cache.storage().data_ptr().cast_context<PackCache>(deletePackCache)
                    : nullptr;
  return packs != nullptr ? packs->get(program, programId, values) : nullptr;
}

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def("row_cache(Tensor[] weights) -> Tensor", makePackCache);
}

}  // namespace recfuse::rows
