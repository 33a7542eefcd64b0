"""Which layers can be sparse or take Winograd's form, where their scheme asks for that."""

import math
from collections import defaultdict

from jaxquant import winograd
from jaxquant.model.planning import Lookup, Plan
from jaxquant.model.qmodel import Recipe
from jaxquant.model.sites import Site

# Layers this deep in a network see rare, large values, which no 8-bit range of theirs serves: in
# ResNet-18 the three of 7x7 pixels would cost more accuracy than the other ten together.
_WINOGRAD_FROM_PIXELS = 64
TOO_SMALL = f"under {_WINOGRAD_FROM_PIXELS} output pixels, Winograd loses too much accuracy"


def tied_layers(plan: Plan) -> set[str]:
    """Those that an embedding reads too."""
    steps = (step for program in plan.programs.values() for step in program.steps)
    return {step.layer for step in steps if isinstance(step, Lookup)}


def obstacles(plan: Plan) -> dict[str, str]:
    """By layer, why it stays dense or direct although its scheme says otherwise."""
    uses: dict[Recipe, list[Site]] = defaultdict(list)
    for site, recipe in plan.recipes.items():
        uses[recipe].append(site)
    loops = {step: program.loops for program in plan.programs.values() for step in program.steps}
    tied = tied_layers(plan)

    def obstacle(recipe: Recipe, site: Site, *others: Site) -> str | None:
        shape = site.geometry
        channels = shape.weights_shape[-2]
        if recipe.scheme.sparsity == "2:4" and channels % 4:
            return "2:4 takes a multiple of 4 input channels"
        if recipe.scheme.sparsity == "2:4" and recipe.name in tied:
            return "2:4 would prune its embedding too"
        if not recipe.scheme.winograd:
            return None
        if found := winograd.obstacle(shape.axes, shape.groups, channels):
            return found
        if others or loops[site] != tuple(site.weights.loops):
            return "Winograd weights suit one input scale, and these have several"
        pixels = math.prod(shape.problem.output_shape(shape.x_shape, 1)[1:])
        return TOO_SMALL if pixels < _WINOGRAD_FROM_PIXELS else None

    return {r.name: found for r, sites in uses.items() if (found := obstacle(r, *sites))}
