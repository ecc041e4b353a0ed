import json
import math

import pytest

from sharkrun import Request, Sampling, SharkrunError

BAD = {
    "max_tokens": [0, -1, 1.5, "3", True],
    "min_tokens": [-1, 1.5, None, True],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-2, 2**31],
    "top_p": [0, 1.01],
    "min_p": [-1, 2],
    "seed": [2**64, 0.5],
    "n": [0, 257],
    "stop": ["", [""], [1], ["a"] * 65, "a" * 1025, 3],
    "ignore_eos": ["yes"],
    "logprobs": [-1, 21],
    "stop_token_ids": [3, [[]], ["a"], [[1] * 65]],
    "presence_penalty": [3, None],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [[1], {"a": 1}, {-1: 1}, {1: 101}],
}


@pytest.mark.parametrize(("name", "value"), [(n, v) for n in BAD for v in BAD[n]])
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(SharkrunError, match=f"^{name} must be"):
        Sampling(**{name: value})


def test_absent_and_null_fields_take_the_defaults():
    data = {"prompt": "a", "top_k": None, "seed": 0, "stop": "x", "logprobs": True}
    request = Request.from_json(data, Sampling(top_k=5, seed=9, n=2), raw=True)
    assert request == Request("a", Sampling(top_k=5, seed=0, n=2, stop=["x"], logprobs=0), True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"prompt": "a", "max_token": 1}, "did you mean 'max_tokens'"),
        ({}, "either"),
        ({"prompt": "a", "ttft_ms": -1}, "ttft_ms"),
        ({"prompt": "a", "user": 5}, "user"),
        ({"prompt": "a", "messages": []}, "either"),
        ({"messages": "hello"}, "list of objects"),
    ],
)
def test_a_malformed_request_is_refused(data, message):
    with pytest.raises(SharkrunError, match=message):
        Request.from_json(data)


@pytest.mark.parametrize("prompt", ["a", [1, 2], [{"role": "user", "content": "a"}]])
def test_a_request_round_trips_through_json(prompt):
    sampling = Sampling(
        seed=2**64 - 1, stop="x", stop_token_ids=[1, [2, 3]], logit_bias={5: -1.5}, logprobs=0
    )
    request = Request(prompt, sampling, True, cache_salt="s", ttft_ms=5, priority=-1, user="u")
    assert Request.from_json(json.loads(json.dumps(request.to_json()))) == request
