"""How each layer is to be quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Literal

from jaxquant import arguments
from jaxquant.weight_format import check_sparsity

_CHOICES = {
    "bits": (8, 4),
    "activations": (None, "dynamic", "static"),
    "calibration": ("minmax", "percentile", "mse", "kl"),
    "rounding": ("nearest", "mse", "gptq"),
    "winograd": (False, True),
}
_FOR_WINOGRAD = {
    "bits": 8,
    "group_size": None,
    "symmetric": True,
    "activations": "static",
    "sparsity": None,
}


@dataclass(frozen=True)
class Scheme:
    """How to quantize a layer.

    Attributes:
      bits: 8 or 4, for the weights.
      group_size: the input channels under one weight scale; by default all of them.
      symmetric: False gives each weight scale an offset.
      activations: None keeps them float. "dynamic" and "static" make them int8, with scales that
        are taken at run time or from the calibration batches.
      calibration: how a static range is chosen: "minmax", "percentile", "mse" or "kl".
      rounding: "nearest"; "mse", which first clips each range to the least squared error; or
        "gptq", which offsets each rounding error in the weights that are not yet rounded.
      sparsity: "2:4" or "blocks", as in `quantize_weights`.
      winograd: runs 3x3 convolutions in Winograd's form, which is faster on the CPU and less
        accurate. It is W8A8, so `activations` defaults to "static".
    """

    bits: int = 8
    group_size: int | None = None
    symmetric: bool = True
    activations: Literal["dynamic", "static"] | None = None
    calibration: Literal["minmax", "percentile", "mse", "kl"] = "percentile"
    rounding: Literal["nearest", "mse", "gptq"] = "gptq"
    sparsity: Literal["2:4", "blocks"] | None = None
    winograd: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"jaxquant.Scheme: {name} must be one of {', '.join(map(repr, choices))}; "
                    f"got {getattr(self, name)!r}."
                )
        object.__setattr__(self, "bits", int(self.bits))
        object.__setattr__(self, "symmetric", bool(self.symmetric))
        if self.group_size is not None:
            size = arguments.as_int("Scheme", "group_size", self.group_size, minimum=1)
            object.__setattr__(self, "group_size", size)
        check_sparsity("Scheme", self.sparsity, self.symmetric)
        object.__setattr__(self, "winograd", bool(self.winograd))
        if self.winograd:
            object.__setattr__(self, "activations", self.activations or "static")
            for name, needed in _FOR_WINOGRAD.items():
                if getattr(self, name) != needed:
                    raise ValueError(
                        f"jaxquant.Scheme: winograd=True needs {name}={needed!r}, "
                        f"got {getattr(self, name)!r}."
                    )

    def __str__(self) -> str:
        suffix = {None: "", "static": "a8", "dynamic": "a8-dynamic"}[self.activations]
        words = [
            f"w{self.bits}{suffix}",
            self.group_size and f"g{self.group_size}",
            not self.symmetric and "asymmetric",
            self.sparsity,
            self.winograd and "winograd",
            self.rounding,
        ]
        return " ".join(word for word in words if word)


NAMED = {
    "w8": Scheme(),
    "w4": Scheme(bits=4, group_size=128),
    "w8a8": Scheme(activations="static"),
    "w8a8-dynamic": Scheme(activations="dynamic"),
    "w4a8-dynamic": Scheme(bits=4, group_size=128, activations="dynamic"),
}


def _parse(scheme: Any) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, str) and scheme in NAMED:
        return NAMED[scheme]
    raise ValueError(
        f"jaxquant.quantize_model: a scheme is one of {', '.join(map(repr, NAMED))}, a jq.Scheme, "
        f"or a dict from patterns to those or None; got {scheme!r}."
    )


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


class Rules:
    """Schemes by parameter path. Of the patterns that match, the most spelled-out one wins."""

    def __init__(self, scheme: Any) -> None:
        given = scheme if isinstance(scheme, Mapping) else {"*": _parse(scheme)}
        if not all(isinstance(pattern, str) for pattern in given):
            raise TypeError(f"jaxquant.quantize_model: patterns are strings, got {list(given)}.")
        self._schemes = {key: None if s is None else _parse(s) for key, s in given.items()}

    def pattern_for(self, path: str) -> str | None:
        found = [pattern for pattern in self._schemes if _matches(path, pattern)]
        return max(reversed(found), key=lambda p: len(p) - p.count("*"), default=None)

    def scheme_for(self, path: str) -> Scheme | None:
        pattern = self.pattern_for(path)
        return None if pattern is None else self._schemes[pattern]

    def check_all_match(self, paths: Sequence[str]) -> None:
        for pattern in self._schemes:
            if not any(_matches(path, pattern) for path in paths):
                nearest = get_close_matches(pattern, dict.fromkeys(paths), n=5, cutoff=0)
                raise ValueError(
                    f"jaxquant.quantize_model: the pattern {pattern!r} matches no layer's weights. "
                    f"Patterns are shell-style, and the nearest paths are {nearest}."
                )
