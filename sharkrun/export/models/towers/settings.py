"""The settings that most towers and image processors spell alike."""

from typing import Any

import torch

from sharkrun.bundle.signature import MAX_PATCHES
from sharkrun.errors import require, require_integer, require_number
from sharkrun.export.config import Config
from sharkrun.export.models import limits
from sharkrun.export.nn.attention import Heads

MAX_PATCH_SIZE = 64
MAX_MERGE_SIZE = 8
MAX_SIDE = 4096  # In pixels.
BILINEAR, LANCZOS, BICUBIC = 2, 1, 3  # Pillow's numbers for its filters.


def pixel_settings(processor: Config) -> dict[str, Any]:
    """Gives the filter that resizes, and each channel's map from a byte to the tower's input."""
    processor.one_of("do_resize", True)
    resample = processor.get("resample")
    require_integer("the image processor's resample", resample, 0, 5)
    factor = processor.positive("rescale_factor", 1 / 255)
    factor = factor if processor.flag("do_rescale", True) else 1.0
    means, deviations = [0.0] * 3, [1.0] * 3
    if processor.flag("do_normalize", True):
        means = _channels(processor, "image_mean", least=-1e3)
        deviations = _channels(processor, "image_std", least=1e-3)
    return {
        "resample": resample,
        "scale": [factor / deviation for deviation in deviations],
        "offset": [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
    }


def _channels(processor: Config, name: str, least: float) -> list[float]:
    given = processor.get(name, 0.5)
    numbers = given if isinstance(given, list) else [given] * 3
    require(len(numbers) == 3, f"the image processor's {name}", given, "three numbers")
    for number in numbers:
        require_number(f"the image processor's {name}", number, least, 1e3)
    return numbers


def token_id(config: Config, name: str, default: int) -> int:
    """Reads a token's id, which older configs call an index."""
    token: int = config.get(f"{name}_token_id", config.get(f"{name}_token_index", default))
    vocab_size = config.section("text_config").get("vocab_size", limits.MAX_VOCAB)
    require_integer(f"config.json's {name}_token_id", token, 0, vocab_size - 1)
    return token


def text_width(config: Config) -> int:
    return config.section("text_config").size("hidden_size", limits.MAX_WIDTH)


def read_heads(vision: Config, key: str) -> Heads:
    """Reads heads that divide the hidden size between them."""
    width = vision.size("hidden_size", limits.MAX_WIDTH)
    num_heads = vision.size(key, limits.MAX_HEADS)
    fits = width % num_heads == 0 and width // num_heads <= limits.MAX_HEAD_DIM
    require(fits, f"the vision tower's {key}", num_heads, "a larger divisor of its hidden size")
    return Heads(num_heads, num_heads, width // num_heads)


def read_activation(vision: Config, key: str) -> str:
    known = limits.ACTIVATIONS | {"gelu": "gelu"}
    return known[vision.one_of(key, "gelu_pytorch_tanh", *known)]


def axial_frequencies(vision: Config, head_dim: int, default_theta: float) -> list[float]:
    """Gives the rotary frequencies of each axis of an image. The two take half a head each."""
    require(head_dim % 4 == 0, "the vision tower's head_dim", head_dim, "a multiple of 4")
    rope = vision.defaults(rope_parameters={}).section("rope_parameters")
    rope.one_of("rope_type", "axial", "default")
    half = head_dim // 2
    theta = rope.positive("rope_theta", default_theta)
    return (1 / theta ** (torch.arange(0, half, 2, device="cpu").float() / half)).tolist()


def require_few_patches(num_patches: int) -> None:
    require_integer("the number of patches in an image", num_patches, 1, MAX_PATCHES)
