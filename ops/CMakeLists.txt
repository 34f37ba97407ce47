# A file's name says how it is built, so a new op needs no line here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS *_simd.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS */*.cu)
file(GLOB plans CONFIGURE_DEPENDS */*_plan.cpp rows/ir/*.cpp rows/import/*.cpp rows/optimize/*.cpp
     rows/cpu/schedule/*.cpp)
list(APPEND plans core/plan_text.cpp offsets/scan_reference.cpp request/guard_words.cpp
     request/request_probe.cpp weights/digest.cpp)
list(TRANSFORM plans PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/" REGEX "^[^/]")
list(REMOVE_ITEM sources ${simd_sources} ${plans})
list(FILTER sources EXCLUDE REGEX "/(fb_ops|device_grid)\\.cpp$")

# These hold no state, so each library links its own copy.
recfuse_objects(recfuse_plans ${plans})
recfuse_objects(recfuse_ops ${sources})

# The SIMD sources, compiled into the namespace `set` with vectors of `bytes`. They round where they
# say so: the compiler may not fuse a product with a sum.
set_property(GLOBAL PROPERTY RECFUSE_SIMD_SOURCES ${simd_sources})
function(recfuse_simd set bytes)
  get_property(sources GLOBAL PROPERTY RECFUSE_SIMD_SOURCES)
  add_library(recfuse_${set} OBJECT ${sources})
  set_target_properties(recfuse_${set} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(recfuse_${set} PRIVATE recfuse_options)
  target_compile_definitions(recfuse_${set} PRIVATE RECFUSE_SIMD=${set} RECFUSE_VECTOR_BYTES=${bytes})
  target_compile_options(recfuse_${set} PRIVATE $<IF:$<BOOL:${RECFUSE_SANITIZE}>,-Og,-O3> -ffp-contract=off
                                                -Wno-psabi ${ARGN})
endfunction()

recfuse_simd(portable 16)
set(parts recfuse_plans recfuse_ops recfuse_portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  recfuse_simd(avx2 32 ${avx2})
  recfuse_simd(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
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
  add_library(recfuse_cuda OBJECT ${cuda_sources})
  target_include_directories(recfuse_cuda PRIVATE "${PROJECT_SOURCE_DIR}")
  set_target_properties(recfuse_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  list(APPEND parts recfuse_device_grid recfuse_cuda)
  message(STATUS "recfuse: CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
else()
  message(STATUS "recfuse: no CUDA kernels")
endif()
set(RECFUSE_OP_OBJECTS ${parts} PARENT_SCOPE)
set(RECFUSE_CUDA_SOURCES ${cuda_sources} PARENT_SCOPE)

recfuse_library(serve recfuse ${parts})
recfuse_objects(recfuse_fb_ops fb/fb_ops.cpp)
recfuse_library(fb recfuse_fb recfuse_fb_ops recfuse_plans)
