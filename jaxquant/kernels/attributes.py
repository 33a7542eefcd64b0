"""Static descriptions in the form that the handlers decode."""

from typing import Any, get_args, get_type_hints

import numpy as np

from jaxquant.problem import Activation

_ACTIVATION_KINDS = get_args(get_type_hints(Activation)["kind"])


def activation_attribute(activation: Activation) -> dict[str, Any]:
    return {
        "kind": np.int32(_ACTIVATION_KINDS.index(activation.kind)),
        "lo": np.float32(activation.lo),
        "hi": np.float32(activation.hi),
        "slope": np.float32(activation.slope),
    }
