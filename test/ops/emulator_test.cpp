#include "test/emulator/planted.h"
#include "test/ops/backends.h"

namespace recfuse::test {
namespace {

using emulator::Fault;

// What the emulator finds wrong with the launch.
std::string findingOn(Fault fault) {
  const emulator::EmulatedGrid grid;
  emulator::clearLog(/*countsSectors=*/true);
  const at::Tensor from = at::arange(8 * cuda::kBlockThreads, at::kInt);
  const at::Tensor to = at::zeros({int64_t{4} * cuda::kBlockThreads}, at::kInt);
  std::string error = errorOf([&] {
    cuda::launch(c10::kCPU, emulator::plantedKernel,
                 {fault, from.const_data_ptr<int32_t>(), to.mutable_data_ptr<int32_t>()}, 1);
  });
  if (error != "no error") return error;
  return emulator::findBadByte(to.const_data_ptr(), to.nbytes())
      .value_or(to.equal(from.narrow(0, 0, to.numel())) ? "right" : "wrong");
}

TEST(Emulator, FindsEachPlantedFault) {
  const std::vector<std::pair<Fault, const char*>> findings{
      {Fault::NoBarrierAfterWrite, "a barrier is missing"},
      {Fault::NoBarrierBeforeWrite, "a barrier is missing: threads"},
      {Fault::ShuffleAsBarrier, "a barrier is missing: threads"},
      {Fault::BarrierInBranch, "barrier"},
      {Fault::MaskLacksOwnLane, "leaves out its own lane 0"},
      {Fault::MaskLacksSource, "which a shuffle reads"},
      {Fault::MaskNamesAbsentLane, "names a lane that never comes"},
      {Fault::MisalignedVector, "a misaligned access of 16 bytes"},
      {Fault::WritesTwice, "byte 48 is written 2 times"},
      {Fault::SkipsAWrite, "byte 144 is written 0 times"},
      {Fault::None, "right"}};
  for (const auto& [fault, finding] : findings)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, finding, findingOn(fault));
}

TEST(Emulator, CountsSectors) {
  findingOn(Fault::None);
  EXPECT_EQ(emulator::sectors().ofWarps.sectors, cuda::kBlockThreads);
  EXPECT_EQ(emulator::sectors().ofInstructions.neededShare(), 1.0);
  findingOn(Fault::StridedLoad);
  EXPECT_DOUBLE_EQ(emulator::sectors().ofWarps.neededShare(), 2.0 / 3);
}

}  // namespace
}  // namespace recfuse::test
