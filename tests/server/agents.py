"""A tiny model that knows of tools and reasoning, and what the tests of agents' protocols share."""

import json
import secrets

import anthropic

from tests.server.running import CHAT, Server
from tests.support import tiny_bundle, with_template

TEMPLATE = """{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}
{%- for m in messages %}[{{ m.role }} {% if m.reasoning_content -%}
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}]{% endfor %}
{%- if add_generation_prompt %}[assistant {% if enable_thinking is false %}<think></think>
{%- endif %}{% endif %}"""
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SCHEMA = {
    "type": "object",
    "properties": {"k": {"enum": [3]}},
    "required": ["k"],
    "additionalProperties": False,
}
KEY = "secret"
PAGE_SIZE = 16


def agent_server(*flags):
    return Server(with_template(tiny_bundle(), TEMPLATE, TAGS), *flags, key=KEY)


def anthropic_client(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def saying(*texts):
    """The fields that make the model write exactly this."""
    return {"guided_grammar": f"start: {json.dumps(''.join(texts))}"}


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "c", "type": "function", "function": function}


def cache_chat(server, messages, tool_names=(), **fields):
    """Runs a chat under a new salt. Returns the salt's field, and the prompt's length."""
    salt = {"cache_salt": secrets.token_hex()}
    tools = [{"type": "function", "function": {"name": name}} for name in tool_names]
    body = {"messages": messages, "tools": tools, "max_tokens": 1, **salt, **fields}
    return salt, server.json(CHAT, body)["usage"]["prompt_tokens"]


def all_cached(length):
    """How many tokens come from the cache when a prompt is the same as an earlier one."""
    return (length - 1) // PAGE_SIZE * PAGE_SIZE
