#pragma once

#include <c10/core/Device.h>

namespace recfuse {

// Does nothing if FBGEMM is loaded already, or is not installed beside torch.
void loadInstalledFbgemm();

// Loads torch's CUDA library if needed. Raises Error if there is no such device.
void requireDevice(c10::Device device);

}  // namespace recfuse
