"""The ops with the schedule taken out of the chooser's hands, for tests and tuning."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant.batches import over_batches
from jaxquant.contractions import Contractions
from jaxquant.kernels.contraction import Choice, call
from jaxquant.kernels.workload import Workload
from jaxquant.problem import Contraction, Operands
from jaxquant.reference.quantize import quantize


def forced(pick: Callable[[Workload], Choice]) -> Contractions:
    """dense, conv and conv_transpose, each running whatever `pick` returns for its workload."""

    def launch(problem: Contraction, operands: Operands[Any]) -> jax.Array:
        return call(pick(Workload.of(problem, operands)), problem, operands)

    return Contractions(lambda problem, operands: over_batches(launch, problem, operands), quantize)


def workload_of(fn: Callable[[Contractions], Any]) -> Workload:
    """The workload of the one contraction that `fn` makes with the ops it is given."""
    seen: list[Workload] = []

    def note(work: Workload) -> Choice:
        seen.append(work)
        return Choice("")

    jax.eval_shape(lambda: fn(forced(note)))
    [work] = seen
    return work
