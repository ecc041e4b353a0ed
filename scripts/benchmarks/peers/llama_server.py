"""Runs llama-server for the `agents` benchmark, with a client that does all it can to help it.

Each conversation has a slot of its own. llama-server shares no prefix between busy slots, and
keeps none over a restart, so the client copies, saves and restores the slots itself.
"""

import json
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil

from scripts.benchmarks.agent_traffic import Json, Traffic, post
from scripts.benchmarks.peers.build import LLAMA_BUILD


@contextmanager
def llama_server(*flags: object) -> Iterator[tuple[psutil.Process, int]]:
    """Runs the server on a free port, and yields its process and that port."""
    local = "--host", "127.0.0.1", "--port", 0, "--offline", "--no-ui"
    command = [*map(str, (LLAMA_BUILD / "bin/llama-server", *local, *flags))]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **output) as server:  # type: ignore[call-overload]
        try:
            log = ""
            while not (ready := re.search(r"listening on .*:(\d+)", log)):
                line = server.stdout.readline()
                assert line, f"llama-server did not start:\n{log[-2000:]}"
                log += line
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield psutil.Process(server.pid), int(ready[1])
        finally:
            server.terminate()


class LlamaServer:
    name = "llama-server"

    def __init__(
        self, model: Path, traffic: Traffic, threads: int, folder: Path, flags: Sequence[str]
    ) -> None:
        sizes = traffic.sizes
        self._traffic = traffic
        self._slots = range(sizes.conversations)
        self._flags = [
            *("--model", model, "--threads", threads),
            *("--parallel", sizes.conversations, "--ctx-size", sizes.conversations * sizes.context),
            # By default, each request copies every idle slot to a cache that no request here reads.
            *("--cache-prompt", "--no-cache-idle-slots", "--slot-save-path", folder),
            *flags,
        ]

    def running(self) -> AbstractContextManager[tuple[psutil.Process, int]]:
        return llama_server(*self._flags)

    def fields(self, conversation: int) -> Json:
        return {"id_slot": conversation}

    def share_start(self, port: int) -> int:
        """Computes the first prompt in one slot, and copies that to the others."""
        request = self._traffic.request(0, 0) | self.fields(0) | {"max_tokens": 1}
        with post(port, "/v1/chat/completions", request) as response:
            num_computed: int = json.load(response)["usage"]["prompt_tokens"]
        _slot(port, 0, "save", "start")
        for slot in self._slots[1:]:
            _slot(port, slot, "restore", "start")
        return num_computed

    def save(self, port: int) -> None:
        for slot in self._slots:
            _slot(port, slot, "save", str(slot))

    def restore(self, port: int) -> None:
        for slot in self._slots:
            _slot(port, slot, "restore", str(slot))


def _slot(port: int, slot: int, action: str, filename: str) -> None:
    with post(port, f"/slots/{slot}?action={action}", {"filename": filename}) as response:
        response.read()
