# A project outside recfuse, built by test_installed.py against the installed package.
cmake_minimum_required(VERSION 3.24)
project(hosts LANGUAGES CXX)
find_package(recfuse 0.1 REQUIRED)

add_library(host OBJECT host.cpp)
target_link_libraries(host PUBLIC LibTorch::cpu ${CMAKE_DL_LIBS})
add_executable(unaware_host)
target_link_libraries(unaware_host PRIVATE host)
add_executable(linked_host)
target_link_libraries(linked_host PRIVATE host recfuse::serve)

add_executable(predictor ../../tools/examples/predictor.cpp)
target_link_libraries(predictor PRIVATE recfuse::rewrite)
