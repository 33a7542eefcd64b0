"""Humming's quantized matrix products, without bias or ReLU (package humming-kernels)."""

import functools
from collections.abc import Iterator

import torch
from humming.layer import HummingLayer

from benchmarks.jobs import Call, Prepare
from benchmarks.peers.pytorch import DEVICE, random
from benchmarks.shapes import Binary, Case, Contraction


def candidates(case: Case, dtype: str) -> Iterator[tuple[str, Prepare]]:
    if isinstance(case, Binary) or case.family != "dense" or dtype == "float32":
        return
    for precision in ("w4a16", "w8a16", "w8a8_dynamic"):
        yield f"humming_{precision}", functools.partial(_product, case, dtype, precision)


@functools.cache
def _layer(k: int, n: int, dtype: str, precision: str) -> HummingLayer:
    int4 = {"dtype": "int4", "group_size": 128}
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=int4 if precision == "w4a16" else {"dtype": "int8"},
        input_config={"dtype": "int8"} if precision == "w8a8_dynamic" else None,
        pad_n_to_multiple=256,
        torch_dtype=getattr(torch, dtype),
    ).to(DEVICE)
    layer.load_from_unquantized(random((n, k), dtype))
    layer.transform()
    return layer


def _product(case: Contraction, dtype: str, precision: str) -> list[Call]:
    layer = _layer(case.cin, case.cout, dtype, precision)
    return [functools.partial(layer, random(case.input_shape, dtype))]
