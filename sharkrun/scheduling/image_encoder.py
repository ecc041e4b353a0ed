"""Schedules the vision tower, and keeps track of which images' features the runner holds.

An image's tokens can be computed only once the tower has turned its pixels into features. The tower
runs in *stages* of about one layer. Each is paid for from its prompt's share of the token budget,
so a large image is spread over many steps, with the other streams' tokens beside it.

The runner keeps the activations of one unfinished image. A prompt that needs another image first
spends its share on that one, so no prompt waits for one that is getting no share.
"""

import bisect
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.sequences import Sequence, SequenceGroup
from sharkrun.scheduling.tasks import EncoderStage, ImageSpan, LlmImage, Stats

IMAGE_CACHE_TOKENS = 8192  # How many tokens' features are kept by default.


@dataclass(slots=True)
class _Unfinished:
    image: LlmImage
    owner: SequenceGroup
    next_stage: int = 0


def keyed(images: Iterable[LlmImage], root_hash: bytes) -> list[LlmImage]:
    """Mixes a request's root into its images' keys, so that features are shared as pages are."""
    return [
        each._replace(span=each.span._replace(key=_hash(root_hash + each.span.key)))
        for each in images
    ]


class ImageEncoder:
    def __init__(self, capacity: int, is_bidirectional: bool, stats: Stats) -> None:
        """`capacity` is how many tokens' features are kept, beside those that prompts need next."""
        self._capacity = capacity
        self._is_bidirectional = is_bidirectional
        self._stats = stats
        self.clear()

    def clear(self) -> None:
        self._lengths: OrderedDict[bytes, int] = OrderedDict()  # By key, least recently used first.
        self._num_tokens = 0
        self._unfinished: _Unfinished | None = None

    def work_left(self, sequence: Sequence) -> int:
        """Counts a prompt's unplanned tokens, and what its images will cost the tower."""
        if not sequence.group.images:
            return sequence.num_unplanned
        missing = (each for each in _remaining(sequence) if each.span.key not in self._lengths)
        return sequence.num_unplanned + sum(sum(each.stage_costs) for each in missing)

    def advance(self, plan: Plan, sequence: Sequence, share: int) -> int:
        """Plans a prompt's next chunk and the stages that it needs, and returns what they cost.

        That is at least `share`, unless the prompt ends. It is more if the last thing planned
        cannot be cut: a stage, or an image whose tokens all see each other.
        """
        stop = sequence.planned
        left = share
        for image in _remaining(sequence):
            span = image.span
            if span.start - stop >= left:
                break
            left -= max(span.start - stop, 0)
            stop = max(span.start, stop)
            while left > 0 and span.key not in self._lengths:
                left -= self._add_stage(plan, sequence, image)
            if left <= 0:
                break
            self._lengths.move_to_end(span.key)
            count = span.stop - stop if self._is_bidirectional else min(span.stop - stop, left)
            left -= count
            stop += count
        num_text = max(min(left, sequence.length - stop), 0)
        if count := stop + num_text - sequence.planned:
            plan.add_chunk(sequence, count)
        return share - left + num_text

    def finish_plan(self, plan: Plan, chunking: Iterable[Sequence]) -> None:
        """Tells each row of its images, and drops the features that there is no room for."""
        if any(each.group.images for each in plan.owners):
            plan.images = [
                _spans_of(owner, row.start_position, row.start_position + len(row.tokens))
                for row, owner in zip(plan.rows, plan.owners, strict=True)
            ]
        if not plan.encoder_stages or self._num_tokens <= self._capacity:
            return
        needed = {image.span.key for each in chunking for image in _remaining(each)[:1]}
        for key in [key for key in self._lengths if key not in needed]:
            if self._num_tokens > self._capacity:
                self._num_tokens -= self._lengths.pop(key)
                plan.dropped_images.append(key)

    def forget(self, group: SequenceGroup) -> None:
        """Gives up the unfinished image of a request that has ended."""
        if self._unfinished and self._unfinished.owner is group:
            self._unfinished = None

    def _add_stage(self, plan: Plan, sequence: Sequence, wanted: LlmImage) -> int:
        """Plans the unfinished image's next stage, or else this one's first. Returns the cost."""
        current = self._unfinished = self._unfinished or _Unfinished(wanted, sequence.group)
        span, costs, pixels = current.image
        index = current.next_stage
        task_id = current.owner.request.task_id
        plan.encoder_stages.append(
            EncoderStage(task_id, span.key, index, None if index else pixels)
        )
        plan.encoder_cost += costs[index]
        sequence.group.usage.num_tokens += costs[index]
        current.next_stage += 1
        if current.next_stage == len(costs):
            self._unfinished = None
            self._lengths[span.key] = span.length
            self._num_tokens += span.length
            self._stats.encoded_images += 1
        return costs[index]


def _remaining(sequence: Sequence) -> list[LlmImage]:
    """Returns the images that have tokens still to be planned."""
    images = sequence.group.images
    return images[bisect.bisect_right(images, sequence.planned, key=lambda each: each.span.stop) :]


def _spans_of(sequence: Sequence, start: int, stop: int) -> tuple[ImageSpan, ...]:
    """Returns the images in a range of positions, and the one that starts last before it."""
    images = sequence.group.images
    first, end = (
        bisect.bisect_left(images, at, key=lambda each: each.span.start) for at in (start, stop)
    )
    return tuple(image.span for image in images[max(first - 1, 0) : end])


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
