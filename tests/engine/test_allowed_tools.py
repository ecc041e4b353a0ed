"""A `tool_choice` of type `allowed_tools`, through the engine."""

from sharkrun import Engine, Sampling
from tests.engine.test_chat import TEMPLATE, TOOLS
from tests.support import tiny_bundle, with_template


def test_only_an_allowed_tool_is_called_and_the_prompt_stays_cached():
    messages = [{"role": "user", "content": "Which of these two tools will you call?"}]
    replies = []
    with Engine.load(with_template(tiny_bundle(), TEMPLATE)) as engine:
        for tool in TOOLS:
            choice = {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [tool]},
            }
            replies.append(
                engine.chat(messages, Sampling(max_tokens=120), tools=TOOLS, tool_choice=choice)
            )
    assert [{call.name for call in reply.tool_calls} for reply in replies] == [{"f"}, {"g"}]
    first, second = (reply.result for reply in replies)
    assert first.prompt_token_ids == second.prompt_token_ids
    assert second.usage.cached_tokens == (second.usage.prompt_tokens - 1) // 16 * 16 > 0
