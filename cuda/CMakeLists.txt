add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
if(JAXQUANT_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warning-as-error>")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu core/*.cc elementwise/*.cc elementwise/*.cu)
nanobind_add_module(_cuda NOMINSIZE ${sources})

set(table "${PROJECT_SOURCE_DIR}/jaxquant/kernels/table.py")
set(generator "${CMAKE_CURRENT_SOURCE_DIR}/generate.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${table}" "${generator}")
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${generator}" "${table}" "${JAXQUANT_KERNELS}"
          "${CMAKE_CURRENT_BINARY_DIR}"
  OUTPUT_VARIABLE generated COMMAND_ERROR_IS_FATAL ANY)

function(add_kernels family)
  list(FILTER generated INCLUDE REGEX "/${family}_[^/]*$")
  if(generated)
    add_library(${family} OBJECT ${generated})
    set_target_properties(${family} PROPERTIES CUDA_ARCHITECTURES "${ARGN}")
    target_link_libraries(_cuda PRIVATE ${family})
  endif()
endfunction()

add_kernels(sm90 90a-real)
add_kernels(sm80 80-real 80-virtual)

# With a static runtime, the module imports on a machine that has no driver.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _cuda LIBRARY DESTINATION jaxquant)
