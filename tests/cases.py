"""Random contractions with their float64 answers. All data is built on the host."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jaxquant as jq


def host_weights(codes, scale=1.0, **kwargs):
    """A QWeight with NumPy leaves, packed on the CPU so that no GPU program is compiled for it."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jq.QWeight.from_codes(codes, scale, **kwargs))


def random_codes(rng, shape, dtype=np.int8, bits=8):
    lo = 0 if dtype == np.uint8 else -(2 ** (bits - 1))
    return rng.integers(lo, lo + 2**bits, shape).astype(dtype)


def two_of_four(rng, codes):
    """Clears two of every four input channels, and some more."""
    *taps, channels, out = codes.shape
    ranks = rng.random((*taps, -(-channels // 4), 4, out)).argsort(axis=-2)
    kept = ranks.reshape(*taps, -1, out)[..., :channels, :] < 2
    return codes * (kept & (rng.random(codes.shape) < 0.8))


def random_weights(
    rng, shape, bits=8, group_size=None, zero=False, offset=False, dtype=np.int8, sparsity=None
):
    """A QWeight `[*taps, in, out]` with values of about 1 / sqrt(depth), and those values."""
    codes = random_codes(rng, shape, dtype, bits)
    codes = two_of_four(rng, codes) if sparsity == "2:4" else codes
    table = (-(-shape[-2] // group_size) if group_size else 1, shape[-1])
    unit = 1 / np.sqrt(max(np.prod(shape[:-1]), 1))
    scale = np.float32(rng.uniform(0.5, 2, table) * unit / 2 ** (bits - 1))
    zero = random_codes(rng, table, dtype, bits) if zero else 0
    offset = np.float32(rng.normal(size=table) * unit) if offset else 0.0
    w = host_weights(
        codes,
        scale,
        bits=bits,
        group_size=group_size,
        zero_point=zero,
        offset=offset,
        sparsity=sparsity,
    )
    return w, oracle.weights(codes, scale, zero, offset, group_size)


def random_encoding(rng, dtype, shape=(), zero=True, clip=None):
    scale = np.float32(rng.uniform(0.01, 0.03, shape))
    return jq.QParams(scale, random_codes(rng, shape, dtype) if zero else 0, dtype, clip)


def random_activation(rng, shape, dtype, encoding_shape=(), zero=True):
    """A float array or a QArray, and its values."""
    if dtype not in (np.int8, np.uint8):
        x = rng.normal(size=shape).astype(dtype)
        return x, x.astype(np.float64)
    codes, params = (
        random_codes(rng, shape, dtype),
        random_encoding(rng, dtype, encoding_shape, zero),
    )
    return jq.QArray(codes, params), oracle.dequantize(codes, params.scale, params.zero_point)


def sum_tolerance(x):
    """The error allowed in a sum, relative to the sum of its terms' magnitudes."""
    if isinstance(x, jq.QArray):
        return 2.0**-20
    if x.dtype == np.float32 and jax.config.jax_default_matmul_precision == "highest":
        return 2.0**-19
    return 2.0**-7 if x.dtype == jnp.bfloat16 else 2.0**-9


def assert_result(result, expected, error):
    """Compares floats or codes with float64 values that may be off by `error` before rounding."""
    if isinstance(result, jq.QArray):
        params = jax.tree.map(np.asarray, result.aligned_params)
        encoding = params.scale, params.zero_point, params.code_range
        oracle.assert_codes(result.codes, expected, error + 2.0**-22 * abs(expected), *encoding)
    else:
        info = jnp.finfo(result.dtype)
        rounding = float(info.eps) * abs(expected) + float(info.smallest_subnormal)
        oracle.assert_within(result, expected, error + rounding)


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    x_shape: tuple
    w_shape: tuple
    x_dtype: type = np.int8
    geometry: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)  # for random_weights
    x_encoding: tuple = ()  # the shape of the input's scale and zero point
    x_zero: bool = True
    bias: type | None = np.float32
    residual: type | None = None
    residual_encoding: tuple = ()
    activation: object = None
    out: object = None  # as the ops take it, or int8 or uint8 for a random encoding
    out_encoding: tuple = ()
    out_clip: tuple | None = None
    seed: int = 0

    @functools.cached_property
    def data(self):
        """The arguments, the float64 result, and the magnitude of the terms behind each value."""
        rng = np.random.default_rng(self.seed)
        x, x_values = random_activation(
            rng, self.x_shape, self.x_dtype, self.x_encoding, self.x_zero
        )
        w, w_values = random_weights(rng, self.w_shape, **self.weights)
        fn = functools.partial(getattr(oracle, self.op), **self.geometry)
        # An offset can cancel its code's term, but not that term's rounding error.
        largest = np.abs(w_values) + (0 if w.offset is None else 2 * np.abs(w.offset).max(axis=0))
        y, magnitude = fn(x_values, w_values), fn(np.abs(x_values), largest)
        args = {"x": x, "w": w, "bias": None, "residual": None}
        for name, shape, dtype in (
            ("bias", y.shape[-1:], self.bias),
            ("residual", y.shape, self.residual),
        ):
            if dtype is not None:
                args[name], values = random_activation(rng, shape, dtype, self.residual_encoding)
                y, magnitude = y + values, magnitude + abs(values)
        out = self.out
        if out in (np.int8, np.uint8):
            out = random_encoding(rng, out, self.out_encoding, clip=self.out_clip)
        return args, out, oracle.activate(y, self.activation), magnitude

    @property
    def args(self):
        return self.data[0]

    def call(self, args, module=jq):
        options = {"activation": self.activation, "out": self.data[1], **self.geometry}
        return getattr(module, self.op)(**args, **options)

    def assert_right(self, result):
        args, _, expected, magnitude = self.data
        assert_result(result, expected, 1.2 * sum_tolerance(args["x"]) * magnitude + 1e-6)

    def check(self, module=jq):
        result = self.call(self.args, module)
        self.assert_right(result)
        return result
