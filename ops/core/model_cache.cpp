#include "ops/core/model_cache.h"

#include <ATen/ops/from_blob.h>

namespace recfuse {
namespace {

void deleteModelCache(void* cache) { delete static_cast<ModelCache*>(cache); }

}  // namespace

at::Tensor ModelCache::makeTensor(c10::ScalarType dtype) {
  return at::for_blob(nullptr, {0})
      .context(new ModelCache(), deleteModelCache)
      .options(at::dtype(dtype).device(c10::kCPU))
      .target_device(c10::kCPU)
      .make_tensor();
}

ModelCache* ModelCache::of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage()
             ? tensor.storage().data_ptr().cast_context<ModelCache>(deleteModelCache)
             : nullptr;
}

void ModelCache::inherit(ModelCache& old, const std::vector<bool>& changed) {
  const std::shared_lock lock(old.mutex_);
  for (const auto& [owner, part] : old.parts_) parts_[owner] = part->after(changed);
}

void ModelCache::restore(const std::vector<at::Tensor>& weights) {
  for (const auto& [owner, part] : parts_) part->restore(weights);
}

}  // namespace recfuse
