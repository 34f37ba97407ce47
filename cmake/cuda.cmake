# Turns CUDA on, for the architectures and the major version that torch was built for.
file(STRINGS "${LibTorch_INCLUDE_DIR}/ATen/cuda/CUDAConfig.h" torch_flags REGEX "NVCC_FLAGS_EXTRA")
# The kernels need the independent thread scheduling of sm_70.
string(REGEX MATCHALL "sm_([7-9][0-9]|[1-9][0-9][0-9])" architectures "${torch_flags}")
list(TRANSFORM architectures REPLACE "sm_" "")
list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
# The newest also gets PTX, for GPUs that come later.
list(POP_BACK architectures newest)
list(TRANSFORM architectures APPEND "-real")
list(APPEND architectures ${newest})
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()
enable_language(CUDA)

file(STRINGS "${LibTorch_LIBRARY_DIR}/libc10_cuda.so" runtime REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
string(REGEX REPLACE ".*\\.so\\.([0-9]+).*" "\\1" torch_cuda "${runtime}")
if(torch_cuda AND NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${torch_cuda}\\.")
  message(FATAL_ERROR "torch was built with CUDA ${torch_cuda}, but ${CMAKE_CUDA_COMPILER} is version "
                      "${CMAKE_CUDA_COMPILER_VERSION}. Name an nvcc ${torch_cuda} with -DCMAKE_CUDA_COMPILER, "
                      "or build for the CPU alone with -DRECFUSE_CUDA=OFF.")
endif()
