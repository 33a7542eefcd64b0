# Sets CMAKE_CUDA_COMPILER to the nvcc on the PATH, or else to PyPI's, if there is either.
set(CMAKE_CUDA_ARCHITECTURES 80-real 80-virtual 90a-real)

function(is_recent_nvcc result nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9.]+)" _ "${banner}")
  if(NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CMAKE_CUDA_COMPILER)
  find_program(nvcc NAMES $ENV{CUDACXX} nvcc VALIDATOR is_recent_nvcc NO_CACHE
               NO_CMAKE_SYSTEM_PATH)
  ask_python(wheel_root "import nvidia.cu13; print(nvidia.cu13.__path__[0])")
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}")
  elseif(EXISTS "${wheel_root}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${wheel_root}/bin/nvcc")
    # That nvcc looks for its libraries in lib64, and the wheel has them in lib.
    string(APPEND CMAKE_CUDA_FLAGS " -L${wheel_root}/lib")
    link_directories("${wheel_root}/lib")
  endif()
endif()
