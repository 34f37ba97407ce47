# Finds a libtorch, unpacked or inside a Python package, without the CUDA set-up that torch's own
# config file insists on. Give its root as LibTorch_ROOT or in CMAKE_PREFIX_PATH.
#
# Defines LibTorch::cpu, LibTorch::cuda (for a CUDA build), LibTorch_VERSION, LibTorch_LIBRARY_DIR.

# Also accepts torch.utils.cmake_prefix_path, which ends in share/cmake.
list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/../../lib" OUTPUT_VARIABLE _libtorch_hints)
find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_hints})
if(LibTorch_CPU_LIBRARY)
  get_filename_component(LibTorch_LIBRARY_DIR "${LibTorch_CPU_LIBRARY}" DIRECTORY)
  get_filename_component(LibTorch_INCLUDE_DIR "${LibTorch_LIBRARY_DIR}/../include" ABSOLUTE)
  foreach(_libtorch_header torch/csrc/api/include/torch/version.h torch/headeronly/version.h)
    if(EXISTS "${LibTorch_INCLUDE_DIR}/${_libtorch_header}")
      file(READ "${LibTorch_INCLUDE_DIR}/${_libtorch_header}" _libtorch_text)
      if(_libtorch_text MATCHES "\"([0-9]+\\.[0-9]+\\.[0-9]+)")
        set(LibTorch_VERSION "${CMAKE_MATCH_1}")
      endif()
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Pass -DLibTorch_ROOT=DIR, the folder that holds lib/libtorch_cpu.so")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(
    LibTorch::cpu INTERFACE "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(
    LibTorch::cpu INTERFACE "${LibTorch_CPU_LIBRARY}" "${LibTorch_LIBRARY_DIR}/libc10.so")
  target_compile_features(LibTorch::cpu INTERFACE cxx_std_20)
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libc10_cuda.so")
    add_library(LibTorch::cuda INTERFACE IMPORTED)
    target_link_libraries(LibTorch::cuda INTERFACE LibTorch::cpu "${LibTorch_LIBRARY_DIR}/libc10_cuda.so")
  endif()
endif()
