"""Anthropic's Messages protocol, as a translation onto the chat route.

request  the handlers, and the request's settings and tools
content  its `system` and `messages`
writer   the message, its events, and errors
"""

from sharkrun.server.anthropic.request import count_tokens, is_slow, parse
from sharkrun.server.anthropic.writer import EARLY_EVENTS, error_json
from sharkrun.server.handler import Route

__all__ = ["POST_ROUTES"]

POST_ROUTES = {
    "/v1/messages": Route(parse, is_slow, error_json=error_json, early_events=EARLY_EVENTS),
    "/v1/messages/count_tokens": Route(count_tokens, error_json=error_json),
}
