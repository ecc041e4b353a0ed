"""The jobs that are timed, here and in other engines. It imports only the standard library."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    name: str
    sequences: int
    depth: int  # Tokens that each sequence has in the cache already.
    prompt: int  # New ones, after those.
    steps: int

    @property
    def num_tokens(self) -> int:
        return self.sequences * (self.prompt + self.steps - 1)

    @property
    def length(self) -> int:
        return self.depth + self.prompt + self.steps

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """The part that is to be cached is the same every time, and the rest is not."""
        tokens = range(min(vocab_size, 10_000))
        cached = random.Random(0).choices(tokens, k=self.depth)
        return [cached + random.choices(tokens, k=self.prompt) for _ in range(self.sequences)]


JOBS = (
    Job("decode, one sequence", 1, 0, 1, 64),
    Job("prefill, 512 tokens", 1, 0, 512, 1),
    Job("decode, 16 sequences", 16, 0, 1, 16),
    Job("decode at depth 2,048", 1, 2048, 1, 32),
)
