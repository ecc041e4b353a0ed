"""The pool of KV cache pages, as ids."""

from collections.abc import Sequence


class PagePool:
    """Reuses pages before it hands out new ones, since untouched pages cost a CPU no memory."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._returned: list[int] = []
        self._num_touched = 0

    @property
    def num_free(self) -> int:
        return self.num_pages - self._num_touched + len(self._returned)

    def take(self, num_tokens: int) -> tuple[int, ...] | None:
        """Pages for all of the tokens, or None."""
        count = -(-num_tokens // self.page_size)
        if count > self.num_free:
            return None
        reused = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        first, self._num_touched = self._num_touched, self._num_touched + count - len(reused)
        return (*reused, *range(first, self._num_touched))

    def give_back(self, pages: Sequence[int]) -> None:
        self._returned += reversed(pages)
