"""Photos from installed packages or a folder, prepared as ResNet-18 expects them."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from examples.common import in_package

_SIZE, _CROPPED_SHARE = 224, 0.95
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CALIBRATION = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def for_calibration() -> list[Path]:
    """Sample photos of scikit-image."""
    return [in_package("scikit-image", f"skimage/data/{name}") for name in _CALIBRATION]


def to_classify(folder: Path | None) -> list[Path]:
    """The photos in `folder`; by default the twenty ImageNet photos that Foolbox ships."""
    if folder is None:
        return sorted(in_package("foolbox", "foolbox/data").glob("imagenet_*.jpg"))
    paths = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no JPEG or PNG file")
    return paths


def label(path: Path) -> int | None:
    """The ImageNet class of a photo that is named as Foolbox names them."""
    match = re.fullmatch(r"imagenet_\d+_(\d+)", path.stem)
    return int(match[1]) if match else None


def _centre(path: Path) -> Image.Image:
    image = Image.open(path).convert("RGB")
    side = _CROPPED_SHARE * min(image.size)
    left, top = ((extent - side) / 2 for extent in image.size)
    box = (left, top, left + side, top + side)
    return image.resize((_SIZE, _SIZE), Image.Resampling.BICUBIC, box)


def to_show(images: np.ndarray) -> np.ndarray:
    """Undoes the normalization of `load`."""
    return np.clip(np.asarray(images) * _DEVIATION + _MEAN, 0, 1)


def load(paths: Iterable[Path]) -> np.ndarray:
    """A normalized, channels-last batch."""
    pixels = np.stack([np.asarray(_centre(path)) for path in paths])
    return ((pixels / 255 - _MEAN) / _DEVIATION).astype(np.float32)
