"""Each family's way of resizing a picture, cutting it up and marking it in the prompt.

They give what transformers' Pillow-based processors give, pixel for pixel. A size is a width and a
height. `export/models/towers` writes the `settings` that each one reads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from PIL.Image import Image

from sharkrun.bundle.manifest import Vision

Size = tuple[int, int]


class Processor(ABC):
    def __init__(self, vision: Vision, spell: Callable[[int], str]) -> None:
        """`spell` gives a token's text."""
        self.vision = vision
        self.settings = vision.settings
        self.spell = spell
        self.token_side = vision.patch_size * vision.merge_size  # In pixels.
        self.token = spell(vision.token)
        self.placeholder = self.token  # What the chat template writes for a picture.

    @abstractmethod
    def fit(self, size: Size) -> list[Size]:
        """Returns the sizes of the images that a picture becomes."""

    @abstractmethod
    def text(self, size: Size) -> str:
        """Returns what takes the place of a picture's placeholder."""

    def cut(self, picture: Image) -> list[Image]:
        """Returns the images that a picture becomes. The tower takes each by itself."""
        return [self.resize(picture, size) for size in self.fit(picture.size)]

    def resize(self, picture: Image, size: Size) -> Image:
        return picture.resize(size, self.settings["resample"])

    def num_tokens(self, size: Size) -> int:
        """Counts the tokens of an image that has been resized."""
        return (size[0] // self.token_side) * (size[1] // self.token_side)

    def tokens_for(self, size: Size) -> str:
        """Returns the run of tokens for a picture's first image."""
        return self.token * self.num_tokens(self.fit(size)[0])


class Idefics3(Processor):
    """Cuts a picture into square tiles, and adds a thumbnail of all of it."""

    def fit(self, size: Size) -> list[Size]:
        side = self.settings["side"]
        columns, rows = self._grid(size)
        return [(side, side)] * (columns * rows + 1)

    def text(self, size: Size) -> str:
        columns, rows = self._grid(size)
        mark = "<fake_token_around_image>"
        tokens = self.tokens_for(size)
        lines = [
            "".join(f"{mark}<row_{row}_col_{column}>{tokens}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        tiles = "\n".join([*lines, "", ""]) if lines else ""
        return f"{tiles}{mark}<global-img>{tokens}{mark}"

    def cut(self, picture: Image) -> list[Image]:
        side = self.settings["side"]
        columns, rows = self._grid(picture.size)
        picture = self.resize(picture, self._scaled(picture.size))
        if columns:
            picture = self.resize(picture, (columns * side, rows * side))
        tiles = [
            picture.crop((left, top, left + side, top + side))
            for top in range(0, rows * side, side)
            for left in range(0, columns * side, side)
        ]
        return [*tiles, self.resize(picture, (side, side))]

    def _scaled(self, size: Size) -> Size:
        """Gives the longer side its set length, and the shorter one an even length."""
        width, height = size
        longest = self.settings["longest_side"]
        ratio = width / height
        shorter = int(longest / ratio if width >= height else longest * ratio)
        shorter = max(shorter + shorter % 2, 1)
        return (longest, shorter) if width >= height else (shorter, longest)

    def _grid(self, size: Size) -> Size:
        """Counts the columns and the rows of tiles. There are none if the thumbnail is enough."""
        width, height = self._scaled(size)
        side = self.settings["side"]
        ratio = width / height
        along = math.ceil(max(width, height) / side)
        across = int(along * side / ratio if width >= height else along * side * ratio)
        across = max(math.ceil(across / side), 1)
        if along == 1 or not self.settings["splits"]:
            return 0, 0
        return (along, across) if width >= height else (across, along)


class Gemma3(Processor):
    """Stretches every picture to one square."""

    def __init__(self, vision: Vision, spell: Callable[[int], str]) -> None:
        super().__init__(vision, spell)
        self.placeholder = spell(self.settings["opening"])

    def fit(self, size: Size) -> list[Size]:
        return [(self.settings["side"], self.settings["side"])]

    def text(self, size: Size) -> str:
        closing = self.spell(self.settings["closing"])
        return f"\n\n{self.placeholder}{self.tokens_for(size)}{closing}\n\n"


class Qwen(Processor):
    """Keeps a picture's size to the nearest token, within a least and a greatest area."""

    def fit(self, size: Size) -> list[Size]:
        step = self.token_side
        least = self.settings["min_pixels"]
        most = self.settings["max_pixels"]
        counts = [round(side / step) for side in size]
        area = math.prod(counts) * step**2
        if area > most:
            shrink = math.sqrt(math.prod(size) / most)
            counts = [max(math.floor(side / shrink / step), 1) for side in size]
        elif area < least:
            grow = math.sqrt(least / math.prod(size))
            counts = [math.ceil(side * grow / step) for side in size]
        columns, rows = counts
        while columns * rows > self.vision.max_tokens:  # A thin strip, whose short side was raised.
            columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
        return [(columns * step, rows * step)]

    def text(self, size: Size) -> str:
        return self.tokens_for(size)


class Gemma4(Processor):
    """Scales every picture to about the same number of tokens, and keeps its shape."""

    def fit(self, size: Size) -> list[Size]:
        step = self.token_side
        most = self.vision.max_tokens
        scale = math.sqrt(most * step**2 / math.prod(size))
        counts = [math.floor(scale * side / step) for side in size]
        if not min(counts):  # A thin strip.
            counts = [min(side // min(size), most) for side in size]
        return [(counts[0] * step, counts[1] * step)]

    def text(self, size: Size) -> str:
        opening, closing = (self.spell(self.settings[name]) for name in ("opening", "closing"))
        return f"{opening}{self.tokens_for(size)}{closing}"


PROCESSORS: dict[str, type[Processor]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "qwen3_5": Qwen,
    "gemma4": Gemma4,
}
