"""The parts of the worker's protocol that need no worker."""

import os
import signal
import threading
import time
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharkrun.runtime.worker.page_tables import TableReceiver, TableSender
from sharkrun.runtime.worker.progress import Silence
from sharkrun.scheduling import LlmTaskInput
from sharkrun.system.descriptors import spare_descriptors

TABLES = st.none() | st.lists(st.integers(0, 2), min_size=1, max_size=6)  # None: as it was.


@given(st.lists(st.dictionaries(st.integers(0, 5), TABLES)), st.integers(1, 8))
def test_the_worker_gets_every_page_table_right(steps, num_slots):
    sender = TableSender(num_slots)
    receiver = TableReceiver()
    tables = {choice: array("i", [9]) for choice in range(6)}
    for step in steps:
        tables |= {choice: array("i", pages) for choice, pages in step.items() if pages}
        rows = [LlmTaskInput(0, (1,), 0, tables[choice], 1, choice) for choice in step]
        sent = [row.pages for row in rows]
        assert [receiver.apply(update) for update in sender.updates(rows, sent)] == sent


def test_new_choices_send_only_their_own_pages():
    prompt = array("i", range(2000))
    rows = [LlmTaskInput(0, (1,), 0, prompt + array("i", [3000 + n]), 1, n) for n in range(255)]
    updates = TableSender(512).updates(rows, [row.pages for row in rows])
    assert sum(len(update[-1]) for update in updates) == 4 * (2000 + 255)


@pytest.mark.parametrize(
    ("is_cpu", "cores", "products", "killed_at"),
    [
        (True, 0, 1e12, 11),  # Stopped or deadlocked, however large the step.
        (True, 0.005, 1e12, 11),  # Polling for something that never comes.
        (True, 1, 0, 11),  # Spinning.
        (True, 64, 0, 11),
        (True, 1, 5e10, 111),  # A large step.
        (True, 0.125, 0, 81),  # A busy machine.
        (False, 1, 0, 11),  # A GPU's driver may spin or sleep as it waits.
        (False, 0, 5e12, 31),
    ],
)
def test_when_a_silent_worker_is_killed(is_cpu, cores, products, killed_at):
    silence = Silence(10, is_cpu, cpu_seconds=7)
    second = next(n for n in range(1, 1000) if silence.tick(1, 7 + n * cores, products))
    assert second == killed_at


def test_a_process_forked_during_a_spawn_can_spawn_too():
    is_inside = threading.Event()

    def spawn_slowly():
        with spare_descriptors():
            is_inside.set()
            time.sleep(0.2)

    thread = threading.Thread(target=spawn_slowly)
    thread.start()
    is_inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        with spare_descriptors():
            os._exit(7)
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
