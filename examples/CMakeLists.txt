cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES C)

find_package(causal_attention REQUIRED)
add_executable(attention attention.c)
target_link_libraries(attention PRIVATE causal_attention::causal_attention)
