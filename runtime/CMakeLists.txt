file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
recfuse_objects(recfuse_runtime ${sources})
recfuse_library(rewrite recfuse_rewrite recfuse_runtime recfuse_passes recfuse_plans ${CMAKE_DL_LIBS})

# Nothing refers to a symbol of a library that only registers ops, so the linker must be told to keep it.
foreach(library serve fb)
  target_link_options(${library} INTERFACE "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:$<INSTALL_INTERFACE:recfuse::>${library}>,--pop-state")
  target_link_libraries(${library} INTERFACE LibTorch::cpu)
endforeach()
target_link_libraries(rewrite PUBLIC serve)
target_include_directories(rewrite INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<INSTALL_INTERFACE:include> $<INSTALL_INTERFACE:include/recfuse>)
