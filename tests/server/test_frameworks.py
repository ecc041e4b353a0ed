"""Agent frameworks, unmodified, through a whole tool loop. They need the extra `agent-tests`.

A forced call makes the tiny model use the tool, and a grammar gives its final answer.
"""

import asyncio
from typing import Literal

import pytest

from tests.server.agents import KEY, agent_server, saying

pytestmark = pytest.mark.slow
ANSWER = saying("Sunny")


@pytest.fixture(scope="module")
def server():
    with agent_server() as running:
        yield running


@pytest.fixture(autouse=True)
def only_our_server(server, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_BASE": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_URL": server.url,
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_API_KEY": KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
        "OTEL_SDK_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def tool():
    def weather(city: Literal["Oslo"]) -> str:
        """Gives the weather."""
        weather.cities.append(city)
        return "sun"

    weather.cities = []
    return weather


def test_openai_agents(tool):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(
        tool_choice="required",  # The SDK lifts it after a call.
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
    )

    class Hooks(agents.RunHooks):
        async def on_tool_end(self, *arguments):
            settings.extra_body = ANSWER

    agent = agents.Agent("a", tools=[agents.function_tool(tool)], model_settings=settings)

    async def run():  # In one event loop, since the SDK keeps its connections.
        whole = await agents.Runner.run(agent, "?", hooks=Hooks())
        settings.extra_body = None
        streamed = agents.Runner.run_streamed(agent, "?", hooks=Hooks())
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    assert (asyncio.run(run()), tool.cities) == (["Sunny"] * 2, ["Oslo"] * 2)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("model", ["openai:local", "anthropic:local"])
def test_pydantic_ai(tool, model, is_streamed):
    pydantic_ai = pytest.importorskip("pydantic_ai")

    def settings(context):
        if tool.cities:
            return {"extra_body": ANSWER}
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        return {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": off}

    agent = pydantic_ai.Agent(model, tools=[tool], model_settings=settings)

    async def run():
        if not is_streamed:
            return (await agent.run("?")).output
        async with agent.run_stream("?") as result:
            return await result.get_output()

    assert (asyncio.run(run()), tool.cities) == ("Sunny", ["Oslo"])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("openai:local", {}), ("openai:local", {"use_responses_api": True}), ("anthropic:local", {})],
)
def test_langchain(tool, name, options, streaming):
    pytest.importorskip("langchain")
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain.chat_models import init_chat_model

    @wrap_model_call
    def steer(request, handler):
        if tool.cities:
            return handler(request.override(model_settings={"extra_body": ANSWER}))
        off = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
        return handler(request.override(tool_choice="weather", model_settings=off))

    model = init_chat_model(name, streaming=streaming, **options)
    agent = create_agent(model, [tool], middleware=[steer])
    messages = agent.invoke({"messages": [{"role": "user", "content": "?"}]})["messages"]
    assert (messages[-1].text, tool.cities) == ("Sunny", ["Oslo"])
