recfuse_dependency(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.5.0.tar.gz)
recfuse_dependency(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz)

file(GLOB inspectors CONFIGURE_DEPENDS inspect/*.cpp)
recfuse_objects(recfuse_inspect ${inspectors})
target_link_libraries(recfuse_inspect PUBLIC nlohmann_json::nlohmann_json)
set(shared rewrite recfuse_inspect)

recfuse_objects(recfuse_commands cli/command.cpp cli/explain.cpp cli/main.cpp cli/optimize.cpp
                cli/print_report.cpp cli/profile.cpp cli/verify.cpp)
target_link_libraries(recfuse_commands PUBLIC CLI11::CLI11 nlohmann_json::nlohmann_json)
set_property(SOURCE cli/main.cpp PROPERTY COMPILE_DEFINITIONS RECFUSE_VERSION="${PROJECT_VERSION}")
add_executable(command)
set_target_properties(command PROPERTIES OUTPUT_NAME recfuse LINKER_LANGUAGE CXX)
target_link_libraries(command PRIVATE recfuse_commands ${shared})

recfuse_objects(recfuse_bindings python/bindings.cpp)
target_link_libraries(recfuse_bindings PUBLIC nlohmann_json::nlohmann_json)
recfuse_library(tools recfuse_tools recfuse_bindings ${shared})
file(GENERATE OUTPUT "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch_version.txt" CONTENT "${LibTorch_VERSION}")

if(NOT SKBUILD)
  add_executable(example_predictor examples/predictor.cpp)
  target_link_libraries(example_predictor PRIVATE rewrite Threads::Threads)
  add_custom_target(product DEPENDS command tools fb example_predictor)
endif()
