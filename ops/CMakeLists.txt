# These hold no state, so each library links its own copy.
recfuse_objects(recfuse_plans regroup/column_plan.cpp lookup/lookup_plan.cpp core/plan_text.cpp request/request_plan.cpp
                request/request_probe.cpp offsets/scan_reference.cpp)

recfuse_objects(
  recfuse_ops
  regroup/column_copier.cpp
  cpu/simd.cpp
  cuda/grid.cpp
  core/dispatcher.cpp
  core/fused_op.cpp
  jagged/gather_ranges.cpp
  core/graph_ops.cpp
  lookup/lookup_bags.cpp
  lookup/lookup_reference.cpp
  offsets/offsets.cpp
  jagged/permute_jagged.cpp
  lookup/pooled_lookup.cpp
  regroup/regroup.cpp
  regroup/regroup_gradient.cpp)

# The SIMD source, compiled as `table` with vectors of `bytes`.
function(recfuse_simd name table bytes)
  add_library(recfuse_${name} OBJECT "${PROJECT_SOURCE_DIR}/ops/cpu/simd_kernels.cpp")
  set_target_properties(recfuse_${name} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(recfuse_${name} PRIVATE recfuse_options)
  target_compile_definitions(
    recfuse_${name} PRIVATE RECFUSE_SIMD_NAME="${name}" RECFUSE_SIMD_TABLE=${table}
                            RECFUSE_VECTOR_BYTES=${bytes})
  target_compile_options(recfuse_${name} PRIVATE $<IF:$<BOOL:${RECFUSE_SANITIZE}>,-Og,-O3> -Wno-psabi ${ARGN})
endfunction()

recfuse_simd(portable kPortable 16)
set(parts recfuse_plans recfuse_ops recfuse_portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  recfuse_simd(avx2 kAvx2 32 ${avx2})
  recfuse_simd(avx512 kAvx512 64 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  list(APPEND parts recfuse_avx2 recfuse_avx512)
endif()

# at::parallel_for is a template, and runs on one thread unless its caller is built with OpenMP.
# The runtime is the one that libtorch brings.
file(STRINGS "${LibTorch_INCLUDE_DIR}/ATen/Config.h" uses_openmp REGEX "AT_PARALLEL_OPENMP 1")
if(uses_openmp)
  target_compile_options(recfuse_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
  file(GLOB openmp "${LibTorch_LIBRARY_DIR}/libgomp*.so*")
  if(NOT openmp OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(openmp -fopenmp)
  endif()
  target_link_libraries(recfuse_ops PUBLIC ${openmp})
endif()

if(RECFUSE_CUDA AND TARGET LibTorch::cuda AND CMAKE_CUDA_COMPILER)
  add_library(recfuse_device_grid OBJECT cuda/device_grid.cpp)
  target_include_directories(recfuse_device_grid SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(recfuse_device_grid PUBLIC recfuse_options LibTorch::cuda)
  add_library(recfuse_cuda OBJECT cuda/launch.cu)
  target_include_directories(recfuse_cuda PRIVATE "${PROJECT_SOURCE_DIR}")
  set_target_properties(recfuse_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  list(APPEND parts recfuse_device_grid recfuse_cuda)
  message(STATUS "recfuse: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "recfuse: no CUDA kernels")
endif()
set(RECFUSE_OP_OBJECTS ${parts} PARENT_SCOPE)

recfuse_objects(recfuse_fb_ops fb/fb_ops.cpp)
recfuse_library(fb recfuse_fb recfuse_fb_ops recfuse_plans)
