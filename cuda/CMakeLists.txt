add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
if(JAXQUANT_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
endif()
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu elementwise/*.cc elementwise/*.cu)
nanobind_add_module(_cuda NOMINSIZE ${sources})
# With a static runtime, the module imports on a machine that has no driver.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _cuda LIBRARY DESTINATION jaxquant)
