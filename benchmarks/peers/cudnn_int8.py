"""cuDNN's int8 convolution fused with scale, bias and ReLU (package nvidia-cudnn-frontend)."""

import functools
from collections.abc import Iterator

import cudnn
import torch

from benchmarks.jobs import Call, Prepare
from benchmarks.peers.pytorch import DEVICE, at_least_2d, pad_channels, random
from benchmarks.shapes import Binary, Case, Contraction

_PLANS_TRIED = 6


def candidates(case: Case, dtype: str) -> Iterator[tuple[str, Prepare]]:
    if isinstance(case, Binary) or case.family != "conv":
        return
    yield "cudnn_int8", functools.partial(_plans, pad_channels(case, 4))
    if (padded := pad_channels(case, 16)) != case:
        yield "cudnn_int8_pad16", functools.partial(_plans, padded)


@functools.cache
def _workspace() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device=DEVICE)


def _plans(case: Contraction) -> list[Call]:
    case = at_least_2d(case)
    handle, types = cudnn.create_handle(), cudnn.data_type
    graph = cudnn.pygraph(
        handle=handle, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )
    per_channel = (1, case.cout, *(1 for _ in case.size))
    inputs = [
        random((case.batch, case.cin, *case.size), "int8"),
        random((case.cout, case.cin // case.groups, *case.kernel), "int8"),
        random(per_channel, "float32"),
        random(per_channel, "float32"),
    ]
    x, w, scale, bias = nodes = [graph.tensor_like(tensor) for tensor in inputs]
    sums = graph.conv_fprop(
        x,
        w,
        padding=list(case.padding),
        stride=list(case.stride),
        dilation=list(case.dilation),
        compute_data_type=types.INT32,
    )
    sums.set_data_type(types.INT32)
    y = graph.relu(graph.add(graph.mul(sums, scale), bias))
    y.set_output(True).set_data_type(types.INT8)
    output = random((case.batch, case.cout, *case.output_shape[1:-1]), "int8")
    buffers = dict(zip([*nodes, y], [*inputs, output], strict=True))

    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    calls: list[Call] = []
    refusals = []
    for index in range(min(_PLANS_TRIED, graph.get_execution_plan_count())):
        call = functools.partial(
            graph.execute_plan_at_index, buffers, _workspace(), index, handle=handle
        )
        try:  # The heuristics also propose plans that cuDNN then cannot build or run.
            graph.build_plan_at_index(index)
            call()
        except Exception as error:
            refusals.append(str(error))
        else:
            calls.append(call)
    if not calls:
        raise RuntimeError(f"cuDNN ran none of its plans: {refusals}")
    return calls
