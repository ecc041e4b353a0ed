"""From a rendered chat and its pictures to the prompt's tokens and images."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from sharkrun.bundle.manifest import Manifest
from sharkrun.errors import PromptTooLong, SharkrunError, Unsupported
from sharkrun.scheduling.tasks import ImageSpan, LlmImage
from sharkrun.system.cancellation import checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image

    from sharkrun.images.processors import Processor

MAX_PICTURES = 64
MAX_TOTAL_PIXELS = 1 << 28
MAX_HELD_BYTES = 2 << 30  # Of resized images. Past it, front ends take no more for a while.
_MAX_DECODING = 2  # At once. The largest picture takes about a gigabyte.


class ImagePrompt(list[int]):
    """A prompt's tokens, with the images that some of them stand for."""

    def __init__(self, tokens: Sequence[int], images: Sequence[LlmImage]) -> None:
        super().__init__(tokens)
        self.images = images


def images_of(tokens: Sequence[int]) -> Sequence[LlmImage]:
    return tokens.images if isinstance(tokens, ImagePrompt) else ()


class ImageReader:
    """Reads the pictures of one model's prompts. Any thread may call it."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._decoding = threading.Semaphore(_MAX_DECODING)
        self._held: dict[object, int] = {}  # Bytes, for each prompt whose images are in use.

    @property
    def is_full(self) -> bool:
        """Whether open requests hold so many pixels that no more should be taken for now."""
        return sum(self._held.copy().values()) > MAX_HELD_BYTES

    def check(self, num_pictures: int) -> None:
        if self._manifest.vision is None:
            model_type = self._manifest.config.get("model_type")
            raise Unsupported(
                f"images are not supported by {self._manifest.source}: this bundle of a "
                f"{model_type} model has no vision tower. docs/images.md lists those that do"
            )
        if num_pictures > MAX_PICTURES:
            raise SharkrunError(f"{num_pictures} images are over the limit of {MAX_PICTURES}")

    def encode(
        self,
        text: str,
        sources: Sequence[Any],
        capacity: int,
        spell: Callable[[int], str],
        tokenize: Callable[[str], list[int]],
    ) -> ImagePrompt:
        """Tokenises a text that has a placeholder for each picture."""
        # Only here, to keep start-up short.
        from sharkrun.images.decoding import to_rgb
        from sharkrun.images.processors import PROCESSORS

        self.check(len(sources))
        vision = self._manifest.vision
        assert vision
        processor = PROCESSORS[vision.family](vision, spell)
        expanded, *pieces = text.split(processor.placeholder)
        _check_placeholders(processor, len(pieces), len(sources), text)
        pictures = _open_all(processor, sources, capacity)
        images: list[Image] = []
        for index, piece in enumerate(pieces):
            with self._decoding, _naming(index):
                checkpoint()
                picture = to_rgb(pictures.pop(0))
                images += processor.cut(picture)
            expanded += processor.text(picture.size) + piece
        tokens = tokenize(expanded)
        placed = list(self._place(processor, images, tokens))
        key = object()
        self._held[key] = sum(each.pixels.nbytes for each in placed)
        weakref.finalize(placed[0].pixels, self._held.pop, key)
        return ImagePrompt(tokens, placed)

    def _place(
        self, processor: Processor, images: Sequence[Image], tokens: list[int]
    ) -> Iterator[LlmImage]:
        """Finds each image's tokens, and works out what the scheduler needs to know of it."""
        vision = processor.vision
        lengths = [processor.num_tokens(image.size) for image in images]
        if tokens.count(vision.token) != sum(lengths):
            raise SharkrunError(f"the tokenizer does not keep {processor.token} as one token")
        stop = 0
        lag = 0
        for image, length in zip(images, lengths, strict=True):
            pixels = np.asarray(image)
            key = hashlib.sha256(repr(image.size).encode() + pixels.data).digest()
            columns = image.width // processor.token_side
            span = ImageSpan(tokens.index(vision.token, stop), length, key, columns, lag)
            stop = span.stop
            lag = span.lag_after
            products = (stage.total(length * vision.merge_size**2) for stage in vision.stages)
            costs = tuple(-(-each // self._manifest.products_per_token) for each in products)
            yield LlmImage(span, costs, pixels)


def _check_placeholders(processor: Processor, found: int, wanted: int, text: str) -> None:
    if found < wanted:
        raise Unsupported(
            f"the chat template shows only {found} of the {wanted} images: "
            "put them in a user's message"
        )
    if found > wanted or processor.token in text.replace(processor.placeholder, ""):
        marks = " or ".join(dict.fromkeys([processor.placeholder, processor.token]))
        raise SharkrunError(f"beside an image, the text may not have {marks}, which stands for one")


def _open_all(processor: Processor, sources: Sequence[Any], capacity: int) -> list[Image]:
    """Reads the pictures' headers, and refuses them if they are too large together."""
    from sharkrun.images.decoding import open_picture

    pictures = []
    for index, source in enumerate(sources):
        with _naming(index):
            pictures.append(open_picture(source))
    num_pixels = sum(each.width * each.height for each in pictures)
    if num_pixels > MAX_TOTAL_PIXELS:
        raise SharkrunError(
            f"the images have {num_pixels} pixels, over the limit of {MAX_TOTAL_PIXELS} in all"
        )
    sizes = [size for each in pictures for size in processor.fit(each.size)]
    if (num_tokens := sum(map(processor.num_tokens, sizes))) > capacity:
        raise PromptTooLong(
            f"the images take {num_tokens} tokens, but there is room for only {capacity} tokens: "
            "send fewer"
        )
    return pictures


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except SharkrunError as error:
        error.args = (f"cannot read image {index + 1}: {error}",)
        raise
