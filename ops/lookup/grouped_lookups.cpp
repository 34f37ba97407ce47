// Independent lookups in one launch on a GPU. On the CPU, where row programs do this work, the op
// only calls torch's.
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_bag.h>

#include "ops/core/op_family.h"
#include "ops/lookup/group_plan.h"
#include "ops/lookup/lookup_launch.h"

namespace recfuse {
namespace {

class LookupGroupKernel final : public FusedKernel {
 public:
  explicit LookupGroupKernel(LookupGroupPlan plan) : lookups_(std::move(plan.lookups)) {}

  size_t outputCount() const override { return lookups_.size(); }

  bool runFast(const Arguments& arguments, Outputs& outputs) const override {
    const std::vector<Member> members = membersOf(arguments);
    const c10::Device device = members[0].table.device();
    if (!isPlain(members[0].table, device) || !cuda::hasGrid(device)) return false;
    LookupLaunch launch;
    std::vector<at::Tensor> copies;
    for (size_t i = 0; i < members.size(); ++i) {
      if (fitsKernel(members[i], device)) {
        copies.push_back(addJob(members[i], i, outputs, launch));
      } else {
        outputs.leaveToTorch(kOddTensor);
        outputs.adopt(i, callTorch(members[i]));
      }
    }
    launch.run(device);
    return true;
  }

  std::vector<at::Tensor> runReference(const Arguments& arguments) const override {
    return c10::fmap(membersOf(arguments), callTorch);
  }

  Outline outline(const Arguments& arguments) const override {
    return {c10::fmap(membersOf(arguments), [](const Member& member) {
      std::vector<c10::SymInt> sizes = member.inputs[0].sym_sizes().vec();
      if (member.lookup.pooling != Pooling::None)
        sizes = {member.inputs[1].sym_size(0) - (member.lookup.includesLastOffset ? 1 : 0)};
      sizes.push_back(member.table.sym_size(1));
      return member.table.new_empty_symint(sizes);
    })};
  }

 private:
  struct Member {
    const GroupedLookup& lookup;
    const at::Tensor& table;
    TensorSpan inputs;
  };

  std::vector<Member> membersOf(const Arguments& arguments) const {
    const TensorSpan tables(arguments[0]);
    TensorSpan inputs(arguments[1]);
    std::vector<Member> members;
    for (const GroupedLookup& lookup : lookups_) {
      TORCH_CHECK(lookup.table < tables.size() && lookup.inputCount() <= inputs.size(),
                  "recfuse::grouped_lookups: too few tables or inputs for the plan");
      members.push_back({lookup, tables[lookup.table], inputs.take(lookup.inputCount())});
    }
    return members;
  }

  static at::Tensor callTorch(const Member& member) {
    const auto& [lookup, table, inputs] = member;
    const at::Tensor ids = lookup.castsIds ? inputs[0].to(c10::kLong) : inputs[0];
    try {
      if (lookup.pooling == Pooling::None) return at::embedding(table, ids);
      return std::get<0>(
          at::embedding_bag(table, ids, inputs[1], false, static_cast<int64_t>(lookup.pooling),
                            false, lookup.weighted ? std::optional(inputs[2]) : std::nullopt,
                            lookup.includesLastOffset, lookup.paddingId));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "recfuse::grouped_lookups: feature '", lookup.name, "': ", error.msg());
    }
  }

  static bool fitsKernel(const Member& member, c10::Device device) {
    const auto& [lookup, table, inputs] = member;
    const at::Tensor& ids = inputs[0];
    if (!isPlain(table, device) || table.dim() != 2 || table.stride(1) != 1 ||
        table.size(1) > INT32_MAX || !isKernelFloat(table.scalar_type()) || !isPlain(ids, device) ||
        ids.numel() > INT32_MAX ||
        !(isIndexType(ids.scalar_type()) || (lookup.castsIds && ids.scalar_type() == c10::kFloat)))
      return false;
    if (lookup.pooling == Pooling::None) return true;
    const auto isDenseVector = [&](const at::Tensor& tensor) {
      return isPlain(tensor, device) && tensor.dim() == 1 && tensor.is_contiguous();
    };
    return ids.dim() == 1 && isDenseVector(inputs[1]) && isIndexType(inputs[1].scalar_type()) &&
           inputs[1].numel() > 0 && lookup.paddingId.value_or(0) < table.size(0) &&
           (!lookup.weighted || (isDenseVector(inputs[2]) && inputs[2].numel() == ids.numel() &&
                                 inputs[2].dtype() == table.dtype()));
  }

  // Returns the ids that the job reads, which are a copy if their strides are odd.
  static at::Tensor addJob(const Member& member, size_t slot, Outputs& outputs,
                           LookupLaunch& launch) {
    const auto& [lookup, table, inputs] = member;
    const bool pools = lookup.pooling != Pooling::None;
    at::Tensor ids = inputs[0].dim() == 1 || inputs[0].dim() == 2 ? inputs[0] : inputs[0].flatten();
    const int64_t bags =
        pools ? inputs[1].numel() - (lookup.includesLastOffset ? 1 : 0) : ids.numel();
    c10::DimVector sizes(pools ? c10::IntArrayRef(bags) : inputs[0].sizes());
    const int64_t width = table.size(1);
    sizes.push_back(width);
    const at::Tensor& result = outputs.make(slot, sizes, table.scalar_type(), table.device());
    Matrix output = matrixOf(table);
    output.data = bytesOf(result);
    output.rowStride = width * output.elementSize;
    cuda::LookupJob& job = launch.add({.table = matrixOf(table),
                                       .output = output,
                                       .ids = integersOf(ids),
                                       .bounds = pools ? integersOf(inputs[1]) : Integers{},
                                       .weights = lookup.weighted ? bytesOf(inputs[2]) : nullptr,
                                       .tableRows = table.size(0),
                                       .idStep = ids.stride(-1),
                                       .idCount = ids.numel(),
                                       .bags = bags,
                                       .width = static_cast<int32_t>(width),
                                       .feature = static_cast<int32_t>(slot),
                                       .boundsKind = pools ? Bounds::Starts : Bounds::OnePerBag,
                                       .pooling = pools ? lookup.pooling : Pooling::Sum,
                                       .paddingId = lookup.paddingId.value_or(-1)});
    job.idType = numberOf(ids.scalar_type());
    if (ids.dim() == 2) {
      job.idColumns = static_cast<int32_t>(ids.size(1));
      job.idRowStep = ids.stride(0);
    }
    return ids;
  }

  std::vector<GroupedLookup> lookups_;
};

}  // namespace

const OpFamily kGroupedLookups({.name = "grouped_lookups",
                                .parameters = "Tensor[] tables, Tensor[] inputs",
                                .parse = parseKernel<LookupGroupKernel, LookupGroupPlan>});

}  // namespace recfuse
