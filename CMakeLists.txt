# `pip install .` drives this. To build by hand, with nanobind and jaxlib 0.10.2 installed:
#   cmake -S . -B build/dev -G Ninja -DPython_EXECUTABLE=$(which python) && ninja -C build/dev
cmake_minimum_required(VERSION 3.25)
project(jaxquant LANGUAGES CXX)

option(JAXQUANT_STRICT "Fail on a missing nvcc or a register spill" OFF)
option(JAXQUANT_CUDA "Build the CUDA module too, if there is an nvcc" ON)
option(JAXQUANT_SANITIZE "Build the CPU module with AddressSanitizer and UBSan" OFF)
set(JAXQUANT_KERNELS "." CACHE STRING "Build only the tensor-core kernels whose names match")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)

if(NOT XLA_INCLUDE_DIR)
  ask_python(XLA_INCLUDE_DIR
    "import importlib.metadata as m; print(m.distribution('jaxlib').locate_file('jaxlib/include'))")
endif()
include_directories("${PROJECT_SOURCE_DIR}")
include_directories(SYSTEM "${XLA_INCLUDE_DIR}")

file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cc cpu/isa/*.cc)
nanobind_add_module(_cpu NOMINSIZE ${cpu_sources})
# Products fuse only where the source says so, or results would depend on a tile's shape. Without
# traps, loops with comparisons vectorise; no value changes.
target_compile_options(_cpu PRIVATE -ffp-contract=off -fno-trapping-math)
if(JAXQUANT_SANITIZE)
  target_compile_options(_cpu PRIVATE -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_cpu PRIVATE -fsanitize=address,undefined)
endif()
install(TARGETS _cpu LIBRARY DESTINATION jaxquant)

if(NOT JAXQUANT_CUDA)
  return()
endif()
include(cuda/find_nvcc.cmake)
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_subdirectory(cuda)
elseif(JAXQUANT_STRICT)
  message(FATAL_ERROR "No nvcc was found.")
else()
  message(WARNING "No nvcc was found: building jaxquant without its CUDA kernels.")
endif()
