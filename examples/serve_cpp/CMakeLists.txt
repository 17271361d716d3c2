cmake_minimum_required(VERSION 3.18)
project(serve LANGUAGES CXX)

find_package(Torch REQUIRED)

add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE torch ${CMAKE_DL_LIBS})
target_compile_features(serve PRIVATE cxx_std_20)
