include(CMakePackageConfigHelpers)

# In a wheel, torch is the package next door. Elsewhere it stays where it was at build time.
set(rpath "$ORIGIN/../lib")
if(SKBUILD)
  list(APPEND rpath "$ORIGIN/../../torch/lib")
else()
  list(APPEND rpath "${LibTorch_LIBRARY_DIR}")
endif()

set(installed serve rewrite fb)
install(TARGETS ${installed} EXPORT recfuse LIBRARY DESTINATION lib)
if(RECFUSE_TOOLS)
  install(TARGETS command tools RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
  install(FILES "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch_version.txt" DESTINATION lib)
  list(APPEND installed command tools)
endif()
if(TARGET recfuse_quick_call)
  install(TARGETS recfuse_quick_call LIBRARY DESTINATION lib)
  list(APPEND installed recfuse_quick_call)
endif()
set_target_properties(${installed} PROPERTIES INSTALL_RPATH "${rpath}")

install(FILES ops/counters.h ops/export.h ops/precision.h DESTINATION include/recfuse/ops)
install(FILES passes/optimize.h passes/report.h DESTINATION include/recfuse/passes)
install(FILES runtime/model_file.h runtime/predictor.h runtime/recfuse.h runtime/requests.h runtime/tables.h
        DESTINATION include/recfuse/runtime)
install(FILES runtime/recfuse.h DESTINATION include/recfuse)

install(EXPORT recfuse NAMESPACE recfuse:: FILE recfuseTargets.cmake DESTINATION lib/cmake/recfuse)
configure_file(cmake/recfuseConfig.cmake.in recfuseConfig.cmake @ONLY)
write_basic_package_version_file(recfuseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/FindLibTorch.cmake "${PROJECT_BINARY_DIR}/recfuseConfig.cmake"
              "${PROJECT_BINARY_DIR}/recfuseConfigVersion.cmake" DESTINATION lib/cmake/recfuse)
