"""`sharkrun chat` holds a conversation in the terminal."""

import difflib
import json
import re
import reprlib
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sharkrun import Engine, Request, Sampling
from sharkrun.cli import flags
from sharkrun.cli.pictures import read_picture, user_message
from sharkrun.cli.prompts import open_prompts
from sharkrun.cli.terminal import complain, say, write
from sharkrun.cli.typed import typed_messages
from sharkrun.errors import SharkrunError
from sharkrun.system.files import lines

Messages = list[dict[str, Any]]

_EXAMPLES = """\
sharkrun chat --model HuggingFaceTB/SmolLM2-135M-Instruct
sharkrun chat --vmfb model.vmfb --system "Answer in one sentence." --temperature 0.7
"""
_HELP = """\
/clear       start again, keeping the system message
/image FILE  send a picture with your next message
/exit        leave, as Ctrl-D does
/help        show this
//WORD       send a message that starts with /WORD
Ctrl-C cuts an answer short. Lines that are pasted together are one message.
"""
_COMMAND = re.compile(r"/(\?|[\w-]*\w)([ \t].*)?")  # One line, which starts with /WORD.
_EXIT_COMMANDS = ("/exit", "/quit", "/bye")
_HELP_COMMANDS = ("/help", "/?")
_MODEL_SWITCHES = ("/think", "/no_think", "/nothink")  # Some models read these in a message.


def run(arguments: Sequence[str]) -> int:
    about = "A conversation in the terminal. /help lists its commands, and Ctrl-D leaves."
    parser = flags.Parser("sharkrun chat", flags.MODEL_USAGE, about, _EXAMPLES)
    add = parser.add_argument_group("conversation").add_argument
    add("--system", metavar="TEXT", help="a system message, which is always kept")
    add("--stats", action="store_true", help="token counts after each answer")
    parser.add_sampling_flags()
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    sampling = flags.sampling(parsed)
    if sampling.n != 1:
        parser.error("a conversation has one answer to each turn, so -n must be 1")
    system = [] if parsed.system is None else [{"role": "system", "content": parsed.system}]
    turns: Messages = []
    pictures: list[bytes] = []  # For the next message.
    status = 0
    with flags.load_engine(parsed) as engine:
        engine.preprocessor.require_task("generate")
        # Fail now, and not after the first message, if the model has no chat template.
        engine.tokenize([*system, {"role": "user", "content": "?"}])
        for text in _user_messages():
            if command := _command(text):
                if command in _EXIT_COMMANDS:
                    break
                if command == "/clear":
                    turns = []
                    pictures = []
                elif command == "/image":
                    try:
                        pictures.append(_attach(engine, text.strip()[len(command) :].strip()))
                    except SharkrunError as error:
                        complain(str(error))
                        status = 1
                elif command in _HELP_COMMANDS:
                    for line in _HELP.splitlines():
                        say(line)
                else:
                    complain(_unknown_command(command))
            elif text.strip():
                try:
                    asked = [*turns, user_message(_content(text), pictures)]
                    pictures = []
                    asked = _fit_context(engine, system, asked, sampling)
                    request = Request(system + asked, sampling, adapter=parsed.adapter)
                    answer = _answer(engine, request, parsed.stats)
                    turns = [*asked, {"role": "assistant", "content": answer}]
                except SharkrunError as error:
                    complain(str(error))
                    status = 1
    return status


def _user_messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        return lines(open_prompts("-"), "the input")
    say("/help lists the commands, Ctrl-C cuts an answer short, and Ctrl-D leaves.")
    return typed_messages(lambda line: _command(line) is not None)


def _command(text: str) -> str | None:
    """Returns the text in lower case if it is a command, or was probably typed as one."""
    line = text.strip().lower()
    if line in ("/clear", *_EXIT_COMMANDS, *_HELP_COMMANDS):
        return line
    if "\n" not in line and line.split()[:1] == ["/image"]:
        return "/image"
    has_form = _COMMAND.fullmatch(line) and line.split()[0] not in _MODEL_SWITCHES
    return line if has_form and sys.stdin.isatty() else None


def _attach(engine: Engine, name: str) -> bytes:
    """Reads a picture, and refuses it now if the model could not take it."""
    if not name:
        raise SharkrunError("give the picture's file: /image FILE")
    with suppress(ValueError, OSError):  # A terminal quotes the name of a file that is dropped.
        if not Path(name).exists():
            (name,) = shlex.split(name)
    picture = read_picture(name)
    engine.tokenize([user_message("", [picture])])
    say("(The picture goes with your next message.)")
    return picture


def _unknown_command(command: str) -> str:
    close = difflib.get_close_matches(command[:100], ["/help", "/clear", "/image", "/exit"], n=1)
    hint = f"did you mean {close[0]}?" if close else "/help lists them."
    return f"{reprlib.repr(command)} is not a command: {hint} To send it, start it with //"


def _content(text: str) -> str:
    """Trims a message. Pasted lines keep their indentation, and // before a command becomes /."""
    trimmed = text.strip()
    if "\n" in trimmed:
        return text.rstrip().lstrip("\n")
    return trimmed[1:] if trimmed.startswith("//") and _COMMAND.fullmatch(trimmed, 1) else trimmed


def _fit_context(engine: Engine, system: Messages, turns: Messages, sampling: Sampling) -> Messages:
    """Drops the oldest turns when the answer would lack room.

    Dropping changes the prefix, which then has to be computed again. So it drops enough for
    several more turns at once.
    """

    def num_tokens_from(first: int) -> int:
        return len(engine.tokenize(system + turns[first:]))

    answer_tokens = min(sampling.max_tokens or engine.capacity // 4, engine.capacity // 2)
    limit = engine.capacity - answer_tokens
    if num_tokens_from(0) <= limit:
        return turns
    last = len(turns) - 1
    shortest = num_tokens_from(last)
    if shortest > engine.capacity:
        raise SharkrunError(
            f"that message makes {shortest} tokens, and there is room for {engine.capacity}"
        )
    user_turns = range(2, last, 2)
    first = next((turn for turn in user_turns if num_tokens_from(turn) <= limit * 3 // 4), last)
    if first:
        say(f"(The context is full: dropped the oldest {first} messages.)")
    return turns[first:]


def _answer(engine: Engine, request: Request, show_stats: bool) -> str:
    """Writes the answer as it comes, and returns its text. Ctrl-C in a terminal cuts it short."""
    stream = engine.stream(request)
    text = ""
    try:
        for delta in stream:
            write(delta.text)
            text += delta.text
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        stream.cancel()
    write("\n")
    if show_stats:
        say(json.dumps(vars(stream.result().usage)))
    return text
