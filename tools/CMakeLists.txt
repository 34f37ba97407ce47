recfuse_dependency(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.5.0.tar.gz)
recfuse_dependency(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz)

file(GLOB inspectors CONFIGURE_DEPENDS inspect/*.cpp)
recfuse_objects(recfuse_inspect ${inspectors})
target_link_libraries(recfuse_inspect PUBLIC nlohmann_json::nlohmann_json)
set(shared rewrite recfuse_inspect)

file(GLOB commands CONFIGURE_DEPENDS cli/*.cpp deploy/*.cpp)
recfuse_objects(recfuse_commands ${commands})
target_link_libraries(recfuse_commands PUBLIC CLI11::CLI11 nlohmann_json::nlohmann_json)
# `deploy --packed` writes the client's function, so the command holds its text.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS deploy/pack.py)
file(READ deploy/pack.py client)
file(CONFIGURE OUTPUT pack_py.inc CONTENT "R\"python(@client@)python\"" @ONLY)
target_include_directories(recfuse_commands PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
# The Python that lowers a .pt2. An installed package names its own when it starts the command.
find_program(RECFUSE_PYTHON python3 HINTS "${LibTorch_LIBRARY_DIR}/../../../../../bin")
target_compile_definitions(recfuse_commands PRIVATE RECFUSE_VERSION="${PROJECT_VERSION}"
                           RECFUSE_PYTHON="$<IF:$<BOOL:${SKBUILD}>,python3,${RECFUSE_PYTHON}>")
add_executable(command)
set_target_properties(command PROPERTIES OUTPUT_NAME recfuse LINKER_LANGUAGE CXX)
target_link_libraries(command PRIVATE recfuse_commands ${shared} ${CMAKE_DL_LIBS})

recfuse_objects(recfuse_bindings python/bindings.cpp python/bound_predictor.cpp)
target_link_libraries(recfuse_bindings PUBLIC nlohmann_json::nlohmann_json)
recfuse_library(tools recfuse_tools recfuse_bindings ${shared})
file(GENERATE OUTPUT "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch_version.txt" CONTENT "${LibTorch_VERSION}")

if(NOT Python_EXECUTABLE AND RECFUSE_PYTHON)
  set(Python_EXECUTABLE "${RECFUSE_PYTHON}")
endif()
find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND AND EXISTS "${LibTorch_LIBRARY_DIR}/libtorch_python.so")
  Python_add_library(recfuse_quick_call MODULE WITH_SOABI python/quick_call.cpp)
  target_link_libraries(recfuse_quick_call PRIVATE recfuse_options "${LibTorch_LIBRARY_DIR}/libtorch_python.so")
  add_dependencies(tools recfuse_quick_call)
endif()

if(NOT SKBUILD)
  add_executable(example_predictor examples/predictor.cpp)
  target_link_libraries(example_predictor PRIVATE rewrite Threads::Threads)
  add_custom_target(product DEPENDS command tools fb example_predictor)
endif()
