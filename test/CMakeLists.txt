recfuse_dependency(GTest https://github.com/google/googletest/archive/refs/tags/v1.17.0.tar.gz)

recfuse_simd(wide 64 -Og)
file(GLOB op_cases CONFIGURE_DEPENDS ops/*_test.cpp)
recfuse_objects(recfuse_op_cases ${op_cases})
recfuse_objects(recfuse_runtime_cases runtime/predictor_test.cpp)

# The kernels' own sources, for the host's compiler.
set(includes test/emulator/cuda_language.h ${RECFUSE_CUDA_SOURCES} test/emulator/planted.cu)
list(TRANSFORM includes REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" includes ${includes})
file(CONFIGURE OUTPUT kernels.cpp CONTENT "${includes}")
add_library(recfuse_emulator OBJECT emulator/memory.cpp emulator/threads.cpp "${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp")
target_link_libraries(recfuse_emulator PRIVATE recfuse_options)
target_compile_options(recfuse_emulator PRIVATE -Og -fno-strict-aliasing)

# The op tests reach into the kernels, and so link their objects instead of the library.
add_executable(op_tests)
target_link_libraries(op_tests PRIVATE recfuse_op_cases recfuse_wide recfuse_emulator ${RECFUSE_OP_OBJECTS})
add_executable(runtime_tests)
target_link_libraries(runtime_tests PRIVATE recfuse_runtime_cases rewrite)
foreach(suite op runtime)
  target_link_libraries(recfuse_${suite}_cases PUBLIC GTest::gtest_main)
  set_target_properties(${suite}_tests PROPERTIES LINKER_LANGUAGE CXX)
  # It brings torch's CUDA library, where there is one.
  target_link_options(${suite}_tests PRIVATE "LINKER:--push-state,--no-as-needed,${LibTorch_LIBRARY_DIR}/libtorch.so,--pop-state")
  add_test(NAME ${suite}_tests COMMAND ${suite}_tests --gtest_brief=1)
endforeach()

recfuse_objects(recfuse_static_model support/static_model.cpp)
recfuse_library(testing recfuse_testing recfuse_static_model)
target_link_libraries(testing PRIVATE rewrite)
