"""Other libraries' ways to compute a case.

Each module has `candidates(case, dtype)`, which yields a name and a function that prepares the
calls. A name is the library, the precision and any remark, as in "cudnn_bf16_pad8".
"""

# Each module, with the package that it needs.
LIBRARIES = {"xla": "jax", "pytorch": "torch", "cudnn_int8": "cudnn", "humming_gemm": "humming"}

FLOAT_TAGS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
