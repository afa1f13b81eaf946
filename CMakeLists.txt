cmake_minimum_required(VERSION 3.24)
project(relfast LANGUAGES NONE)

set(TORCH_ROOT "" CACHE PATH "The folder of the torch package")

function(add_kernels name source)
  add_library(${name} SHARED ${source})
  set_target_properties(${name} PROPERTIES
    PREFIX "" CXX_STANDARD 17 CUDA_STANDARD 17 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_ROOT}/include)
  # The stable ABI of torch 2.11: one binary serves that version and every later one.
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # Built beside a CPU-only torch, the CUDA library finds its symbols through libtorch at run time.
    target_link_options(${name} PRIVATE LINKER:--no-as-needed)
  endif()
  foreach(part torch torch_cpu ${ARGN})
    find_library(${part}_LIBRARY ${part} PATHS ${TORCH_ROOT}/lib NO_DEFAULT_PATH)
    if(${part}_LIBRARY)
      target_link_libraries(${name} PRIVATE ${${part}_LIBRARY})
    endif()
  endforeach()
  install(TARGETS ${name} LIBRARY DESTINATION . RUNTIME DESTINATION .)
endfunction()

# A missing compiler leaves its library out, and the reference serves. A compile error is still an error.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_kernels(relfast_cpu csrc/cpu.cpp)
  if(NOT MSVC)
    # These let the loops vectorise. Unlike -ffast-math, they keep NaN and infinity.
    target_compile_options(relfast_cpu PRIVATE -Wall -fopenmp-simd -fno-trapping-math -fno-math-errno)
  endif()
  check_language(CUDA)
endif()

if(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED ENV{CUDAARCHS})
    # Turing to Hopper as machine code, and PTX for whatever is newer.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 CACHE STRING "")
  endif()
  enable_language(CUDA)
  add_kernels(relfast_cuda csrc/cuda.cu torch_cuda)
  target_compile_definitions(relfast_cuda PRIVATE USE_CUDA)
  target_compile_options(relfast_cuda PRIVATE --expt-relaxed-constexpr)
endif()

string(STRIP "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" compiler)
file(WRITE ${CMAKE_BINARY_DIR}/build.json "{
  \"C++ compiler\": \"${compiler}\",
  \"nvcc\": \"${CMAKE_CUDA_COMPILER_VERSION}\",
  \"CUDA architectures\": \"${CMAKE_CUDA_ARCHITECTURES}\"
}\n")
install(FILES ${CMAKE_BINARY_DIR}/build.json DESTINATION .)
