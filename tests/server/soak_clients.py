"""The soak's clients: ordinary ones, heavy ones, and two that watch. They use plain sockets."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from itertools import pairwise

from tests.server.running import CHAT, TEXT, events
from tests.support import random_prompts

BAD = [b"{", b'{"prompt": [999]}', b'{"prompt": "a", "guided_regex": "("}', b'{"n": 0}']
STREAMED = {"stream": True, "return_token_ids": True}
LONG_PROMPT = random_prompts([30_000])[0]
BYSTANDER = {"prompt": [3, 1, 4], "max_tokens": 200, "ignore_eos": True, "temperature": 0}
BYSTANDER |= {"logprobs": 0}


def ordinary(number):
    rng = random.Random(number)
    prompt = [number % 3] * rng.choice([1, 40]) + rng.choices(range(256), k=rng.randint(1, 60))
    fields = {"prompt": prompt, "max_tokens": rng.randint(1, 40), "seed": number, "logprobs": 0}
    fields |= {"n": rng.choice([1, 1, 1, 3]), "temperature": rng.choice([0, 1])}
    return fields | rng.choice([{}, {}, {}, {"presence_penalty": 1}, {"regex": "[a-m]{5,30}"}])


ORDINARY = [ordinary(number) for number in range(150)]
_DRAWN = {"temperature": 1, "seed": 1, "logprobs": 0, "ignore_eos": True}
_BIASES = {str(token): token % 3 for token in range(300)}
HEAVY = [
    _DRAWN | {"prompt": LONG_PROMPT, "n": 255, "max_tokens": 2},
    _DRAWN | {"prompt": LONG_PROMPT[:12_000], "n": 255, "max_tokens": 2, "repetition_penalty": 1.1},
    _DRAWN | {"prompt": LONG_PROMPT[:4000], "n": 256, "max_tokens": 8, "repetition_penalty": 1.05},
    _DRAWN | {"prompt": [7], "n": 256, "max_tokens": 4, "logit_bias": _BIASES},
]


def encode(fields):
    return json.dumps(fields | {"guided_regex": fields.get("regex")}).encode()


def choices_of(answer):
    """The text, tokens and log-probabilities of each choice in a streamed answer."""
    head, _, text = answer.decode().partition("\r\n\r\n")
    assert " 200 " in head and text.endswith("data: [DONE]\n\n"), answer[-300:]
    choices = defaultdict(lambda: ["", [], []])
    for event in events(text):
        (part,) = event["choices"]
        new = part["text"], part["token_ids"], part["logprobs"]["token_logprobs"]
        choices[part["index"]] = [a + b for a, b in zip(choices[part["index"]], new, strict=True)]
    return [tuple(choices[index]) for index in sorted(choices)]


@asynccontextmanager
async def request(port, path, data=None):
    """Yields a reader of the answer. HTTP/1.0 leaves its bytes unframed."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        method = "GET" if data is None else "POST"
        data = data or b""
        writer.write(f"{method} {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        writer.write(data)
        yield reader
    finally:
        writer.close()


async def call(port, path, data=None, patience=None):
    """The whole answer, or None if the client left after `patience` seconds."""
    async with request(port, path, data) as reader:
        with suppress(TimeoutError):
            return await asyncio.wait_for(reader.read(), patience)


class Clients:
    """Each public method is one visit by one kind of client."""

    def __init__(self, port, solo):
        """`solo` gives the choices that a request has when it runs alone."""
        self.counts = Counter()
        self._port = port
        self._solo = solo

    async def ordinary(self, rng):
        roll = rng.random()
        if roll < 0.1:
            await self._refused(TEXT, rng.choice(BAD), "bad")
        else:
            await self._compare(rng.choice(ORDINARY), "good", rng.random() if roll < 0.25 else None)

    async def many_choices(self, rng):
        await self._compare(rng.choice(HEAVY), "good and heavy")

    async def endless(self, rng):
        fields = _DRAWN | STREAMED | {"prompt": "a", "n": 256, "max_tokens": 100_000}
        assert not await call(self._port, TEXT, encode(fields), rng.uniform(2, 10))
        self.counts["endless"] += 1

    async def slow_reader(self, rng):
        fields = _DRAWN | STREAMED | {"prompt": "a", "n": 128, "max_tokens": 9000, "logprobs": 20}
        async with request(self._port, TEXT, encode(fields)) as reader:
            for _ in range(rng.randint(10, 40)):
                await reader.readexactly(64 << 10)
                await asyncio.sleep(1)
        self.counts["slow reader"] += 1

    async def many_messages(self, rng):
        message = b'{"role": "tool", "tool_call_id": "1", "content": "x"}'
        data = b'{"messages": [%s]}' % b",".join([message] * 80_000)
        await call(self._port, CHAT, data, rng.uniform(0.1, 1))
        self.counts["many messages"] += 1

    async def too_large(self, rng):
        long_prompt = {"prompt": "1" * 8_000_000}
        long_answer = {"prompt": "a", "n": 256, "max_tokens": 100_000, "ignore_eos": True}
        await self._refused(TEXT, encode(rng.choice([long_prompt, long_answer])), "too large")

    async def _refused(self, path, data, kind):
        answer = await call(self._port, path, data)
        assert b" 400 " in answer[:20], answer[:300]
        self.counts[kind] += 1

    async def _compare(self, fields, kind, patience=None):
        answer = await call(self._port, TEXT, encode(fields | STREAMED), patience)
        if answer is not None:
            assert choices_of(answer) == self._solo(fields), f"{fields!s:.200} differs"
        self.counts["left" if answer is None else kind] += 1


def watch(port, seconds, expected):
    """Streams one request after another, and polls /health. It has a process of its own."""
    deadline = time.monotonic() + seconds
    gaps = []
    health = []

    async def bystander():
        while time.monotonic() < deadline:
            times = []
            parts = []
            async with request(port, TEXT, encode(BYSTANDER | STREAMED)) as reader:
                while part := await reader.read(1 << 16):
                    parts.append(part)
                    if b"data: " in part:
                        times.append(time.monotonic())
            assert choices_of(b"".join(parts)) == expected
            gaps.extend(later - earlier for earlier, later in pairwise(times))

    async def poll():
        while (start := time.monotonic()) < deadline:
            answer = await call(port, "/health")
            assert b" 200 " in answer[:20], answer
            health.append(time.monotonic() - start)
            await asyncio.sleep(0.2)

    async def both():
        await asyncio.gather(bystander(), poll())

    asyncio.run(both())
    gaps.sort()
    return {
        "median_gap": round(gaps[len(gaps) // 2], 3),
        "99th_percentile_gap": round(gaps[len(gaps) * 99 // 100], 3),
        "longest_gap": round(gaps[-1], 3),
        "health_checks": len(health),
        "slowest_health": round(max(health), 3),
    }
