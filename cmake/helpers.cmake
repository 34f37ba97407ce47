include(FetchContent)

# A dependency comes from FETCHCONTENT_SOURCE_DIR_<NAME>, else from the system, else from its release.
function(recfuse_dependency name url)
  FetchContent_Declare(${name} URL ${url} DOWNLOAD_EXTRACT_TIMESTAMP ON FIND_PACKAGE_ARGS CONFIG GLOBAL)
  FetchContent_MakeAvailable(${name})
endfunction()

add_library(recfuse_options INTERFACE)
target_include_directories(recfuse_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_link_libraries(recfuse_options INTERFACE LibTorch::cpu Threads::Threads)
target_compile_definitions(recfuse_options INTERFACE AT_PER_OPERATOR_HEADERS FMT_HEADER_ONLY)
target_compile_options(
  recfuse_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)
# torch's headers and ours must agree on fmt, so its copy comes first.
if(NOT EXISTS "${LibTorch_INCLUDE_DIR}/fmt/format.h")
  recfuse_dependency(fmt https://github.com/fmtlib/fmt/archive/refs/tags/12.0.0.tar.gz)
  target_link_libraries(recfuse_options INTERFACE fmt::fmt-header-only)
endif()

# Object files, compiled against one precompiled header of torch's JIT.
function(recfuse_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PUBLIC recfuse_options)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  elseif(TARGET recfuse_plans AND NOT target STREQUAL "recfuse_plans")
    target_precompile_headers(${target} REUSE_FROM recfuse_plans)
  else()
    target_precompile_headers(${target} PRIVATE "${PROJECT_SOURCE_DIR}/cmake/precompiled.h")
  endif()
endfunction()

# A shared library that exports only what is marked RECFUSE_API.
function(recfuse_library target name)
  add_library(${target} SHARED)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE ${ARGN})
  set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${exports}")
endfunction()
