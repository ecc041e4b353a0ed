"""What a user sees when the card fails."""

import pytest

from scripts.cuda_emulator import counts
from tests.cuda.emulated import SCRIPT, emulate
from tests.server.running import TEXT, Server
from tests.support import command, exported

GENERATE = "--prompt=Hello", "--max-tokens=12", "--ignore-eos"
STEP_LAUNCHES = 19


def bundle(**options):
    return exported(target="cuda:sm_90a", weights="q8", **options)


def run(*options, vmfb=None):
    return emulate(*command("--vmfb", vmfb or bundle(), *GENERATE), options=options, timeout=120)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """The events of a run that comes after the known-answer test has passed."""
    log = tmp_path_factory.mktemp("healthy") / "log"
    assert run().returncode == run("--log", log).returncode == 0
    return counts.events(log)


def assert_one_line(done, *words):
    assert done.returncode == 1, done.stderr
    (line,) = [each for each in done.stderr.splitlines() if not each.startswith("emulate-cuda")]
    assert all(word in line for word in words) and "rebuild" not in line, line


@pytest.mark.parametrize("launch", [1, 5 * STEP_LAUNCHES + 3])
def test_a_kernel_fault_ends_the_process_and_names_the_drivers_error(healthy, launch):
    done = run(f"--inject=kernel-fault:{launch}")
    assert_one_line(done, "cuda://0 has failed", "CUDA_ERROR_ILLEGAL_ADDRESS")


def test_a_fault_in_the_known_answer_test_is_not_blamed_on_the_bundle(tmp_path, monkeypatch):
    vmfb = bundle()
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path))
    assert_one_line(run("--inject=kernel-fault:3", vmfb=vmfb), "CUDA_ERROR_ILLEGAL_ADDRESS")


def test_a_lost_card_ends_the_process(healthy):
    assert_one_line(run(f"--inject=lost-card:{3 * STEP_LAUNCHES}"), "has failed (CUDA_ERROR_")


@pytest.mark.parametrize("launch", [9, 12, 200])
def test_a_fault_on_either_of_two_cards_ends_the_process(launch):
    done = run("--cards=2", f"--inject=kernel-fault:{launch}", vmfb=bundle(tensor_parallel=2))
    assert_one_line(done, "has failed", "CUDA_ERROR_ILLEGAL_ADDRESS")


def test_whichever_allocation_fails_the_error_says_what_to_lower(healthy):
    count = sum(each["event"] == "allocate" and each["kind"] == "device" for each in healthy)
    assert count > 5
    for number in range(1, count + 1):
        assert_one_line(run(f"--inject=allocation:{number}"), "free some memory, or")


def test_the_server_restarts_its_worker_and_the_answer_is_unchanged(healthy):
    body = {
        "prompt": "Hello",
        "max_tokens": 12,
        "ignore_eos": True,
        "temperature": 0,
        "logprobs": 0,
    }
    with Server(bundle(), prefix=[SCRIPT, f"--inject=kernel-fault:{5 * STEP_LAUNCHES}"]) as server:
        disturbed = server.json(TEXT, body)["choices"]
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in server.log and "restarting" in server.log
        assert server.json(TEXT, body)["choices"] == disturbed
