"""The hashes under which pages are cached.

A full page's hash covers its tokens and the hash of the page before it, and so the whole prefix.
It also covers the content of any image that starts on the page.
Each is computed once: a prompt's are kept with its request, and the rest with each choice.
"""

import bisect
import hashlib
import struct

from sharkrun.scheduling.sequences import PartialPage, Sequence


def hash_of_page(sequence: Sequence, index: int, page_size: int) -> bytes:
    """Returns the hash of one of a sequence's full pages."""
    group = sequence.group
    of_prompt = group.prompt_hashes
    of_output = sequence.output_hashes
    while (num_hashed := len(of_prompt) + len(of_output)) <= index:
        earlier = of_output or of_prompt
        parent = earlier[-1] if earlier else group.root_hash
        start = num_hashed * page_size
        stop = start + page_size
        hashes = of_prompt if stop <= len(group.prompt) else of_output
        hashes.append(_hash_page(parent, sequence, start, stop))
    return of_prompt[index] if index < len(of_prompt) else of_output[index - len(of_prompt)]


def page_hashes(sequence: Sequence, first: int, stop: int, page_size: int) -> list[bytes]:
    """Returns the hashes of a range of a sequence's full pages."""
    if first >= stop:
        return []
    hash_of_page(sequence, stop - 1, page_size)
    of_prompt = sequence.group.prompt_hashes
    split = len(of_prompt)
    of_output = sequence.output_hashes[max(first - split, 0) : max(stop - split, 0)]
    return of_prompt[first:stop] + of_output


def partial_page(
    sequence: Sequence, end: int, page_size: int, salt: bytes = b""
) -> PartialPage | None:
    """Hashes the last page of a sequence's first `end` tokens. None if that page is full."""
    index, num_filled = divmod(end, page_size)
    if not num_filled:
        return None
    parent = hash_of_page(sequence, index - 1, page_size) if index else sequence.group.root_hash
    return PartialPage(end, _hash_page(parent, sequence, end - num_filled, end) + salt)


def _hash_page(parent: bytes, sequence: Sequence, start: int, stop: int) -> bytes:
    tokens = sequence.tokens.between(start, stop)
    content = struct.pack(f"<{len(tokens)}q", *tokens)
    if images := sequence.group.images:
        first, end = (
            bisect.bisect_left(images, at, key=lambda each: each.span.start) for at in (start, stop)
        )
        for span, _, _ in images[first:end]:
            content += struct.pack("<qq", span.start, span.length) + span.key
    return hashlib.sha256(parent + content).digest()
