"""save and load: a manifest and its tensors as one safetensors file."""

import os
import stat
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxquant.files import decoding, encoding
from jaxquant.files.decoding import FileError

_FORMAT = "jaxquant"
_DTYPES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64", "complex64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def _checksum(manifest: str, tensors: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(manifest.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        total = zlib.crc32(f"{tensor.dtype.name}{list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _on_host(name: str, array: Any) -> np.ndarray:
    if array.dtype.name not in _DTYPES:
        raise TypeError(f"jaxquant.save: {name} is {array.dtype}, which the format cannot hold.")
    # safetensors writes an array's memory as it lies, whatever its strides.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes a quantized model, or any tree of arrays and jaxquant's values, as safetensors.

    The file at `path` is replaced in one step, and only once the new one is whole.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"jaxquant.save: there is no folder {target.parent}.")
    manifest, arrays, version = encoding.encode("save", tree)
    tensors = {name: _on_host(name, array) for name, array in arrays.items()}
    metadata = {
        "format": _FORMAT,
        "version": str(version),
        "manifest": manifest,
        "crc32": _checksum(manifest, tensors),
    }
    with tempfile.TemporaryDirectory(prefix=".jaxquant-", dir=target.parent) as folder:
        draft = Path(folder) / target.name
        draft.touch()  # shows the mode that a new file gets
        mode = (target if target.exists() else draft).stat().st_mode
        safetensors.numpy.save_file(tensors, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads what `save` wrote, onto the default device.

    `like` gives the containers other than dicts, lists and tuples. For a quantized model it is the
    float parameters, real or abstract.
    """
    source = f"jaxquant.load: {path}"
    if Path(path).is_dir():
        raise IsADirectoryError(f"{source} is a folder, not a file from jq.save.")
    try:
        with safetensors.safe_open(path, "numpy") as file, decoding.refusing_damage(source):
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise FileError(f"{source} is a safetensors file, but not one from jq.save.")
            decoding.check_version(source, int(metadata["version"]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _checksum(metadata["manifest"], tensors) != metadata["crc32"]:
                raise ValueError("its checksum is wrong, so it was damaged or edited.")
            manifest = decoding.parse(source, metadata["manifest"])
    except safetensors.SafetensorError as error:
        raise FileError(f"{source} is truncated, or is not a safetensors file: {error}") from error
    return decoding.decode(source, manifest, tensors, like)
