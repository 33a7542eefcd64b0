"""cuBLAS, cuDNN and tinygemm through PyTorch, without bias or ReLU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from benchmarks.jobs import Call, Prepare
from benchmarks.peers import FLOAT_TAGS
from benchmarks.shapes import Binary, Case, Contraction, Shape

DEVICE = "cuda"

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too


def candidates(case: Case, dtype: str) -> Iterator[tuple[str, Prepare]]:
    if isinstance(case, Binary):
        return
    tag = FLOAT_TAGS[dtype]
    if case.family == "dense":
        yield f"cublas_{tag}", partial(_linear, case, dtype)
        if dtype == "bfloat16":
            yield "tinygemm_w4a16", partial(_tinygemm, case)
        if case.batch > 16:  # the least that torch._int_mm takes
            yield "cublas_int8", partial(_int8_product, case)
        return
    yield f"cudnn_{tag}", partial(_convolution, case, dtype)
    for multiple in (4, 8):
        if (padded := pad_channels(case, multiple)) != case:
            yield f"cudnn_{tag}_pad{multiple}", partial(_convolution, padded, dtype)


def pad_channels(case: Contraction, multiple: int) -> Contraction:
    """cuDNN's fast kernels need aligned channels. Making the padded copy is not timed."""
    if case.groups > 1:
        return case
    return replace(
        case, cin=case.cin + -case.cin % multiple, cout=case.cout + -case.cout % multiple
    )


def at_least_2d(case: Contraction) -> Contraction:
    """PyTorch has no channels-last layout in one dimension."""
    if len(case.size) > 1:
        return case
    size, kernel, stride, dilation = (
        (1, *axes) for axes in (case.size, case.kernel, case.stride, case.dilation)
    )
    return replace(case, size=size, kernel=kernel, stride=stride, dilation=dilation)


def random(shape: Shape, dtype: str) -> torch.Tensor:
    """Random values, stored channels-last if they have spatial axes."""
    if dtype == "int8":
        values = torch.randint(-127, 128, shape, dtype=torch.int8, device=DEVICE)
    else:
        values = torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE)
    formats = {2: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}
    return values.contiguous(memory_format=formats[len(shape)])


def _linear(case: Contraction, dtype: str) -> list[Call]:
    x, w = random(case.input_shape, dtype), random((case.cout, case.cin), dtype)
    return [partial(functional.linear, x, w)]


def _int8_product(case: Contraction) -> list[Call]:
    x, w = random(case.input_shape, "int8"), random((case.cout, case.cin), "int8")
    return [partial(torch._int_mm, x, w.T)]


def _tinygemm(case: Contraction) -> list[Call]:
    group_size, inner_tiles = 128, 8
    nibbles = random((case.cout, case.cin // 2), "int8").view(torch.uint8)
    w = torch._convert_weight_to_int4pack(nibbles, inner_tiles)
    scales_and_zeros = random((case.cin // group_size, 2 * case.cout), "bfloat16")
    x = random(case.input_shape, "bfloat16")
    return [
        partial(
            torch._weight_int4pack_mm, x, w, group_size, scales_and_zeros.view(-1, case.cout, 2)
        )
    ]


def _convolution(case: Contraction, dtype: str) -> list[Call]:
    case = at_least_2d(case)
    op = getattr(functional, f"{case.family}{len(case.size)}d")
    x = random((case.batch, case.cin, *case.size), dtype)
    geometry = dict(
        stride=case.stride, padding=case.padding, dilation=case.dilation, groups=case.groups
    )
    if case.family == "conv":
        w = random((case.cout, case.cin // case.groups, *case.kernel), dtype)
        return [partial(op, x, w, **geometry)]
    w = random((case.cin, case.cout // case.groups, *case.kernel), dtype)
    extra = [s + 2 * p - r for s, p, r in zip(case.stride, case.padding, case.reach, strict=True)]
    return [partial(op, x, w, output_padding=extra, **geometry)]
