"""Reads text and JSON in any common encoding, and finds our cache folder."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from sharkrun.errors import SharkrunError

MAX_CHARACTERS = 16 << 20  # In a line, or in a settings file.
BLANK = " \t\n\x1a"  # The last is how some Windows tools end a file.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Yields lines of UTF-8, 16 or 32, with any ending. Undecodable bytes become surrogates."""
    encoding = _guess_encoding(stream.peek(4)[:4])
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        for number, line in enumerate(iter(partial(text.readline, MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise SharkrunError(f"{name}, line {number}: over {MAX_CHARACTERS} characters long")
            yield line.removeprefix("\ufeff")  # Files joined with `cat` have marks inside.
    except UnicodeError as error:
        raise SharkrunError(f"{name} is not valid {encoding} text: save it as UTF-8") from error


def _guess_encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:2]:  # An ASCII character in UTF-16, with no mark before it.
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8-sig"


def is_unicode(text: str) -> bool:
    """Says whether text is free of surrogates, which stand for undecodable bytes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def cache_folder() -> Path:
    return Path(os.environ.get("SHARKRUN_CACHE") or platformdirs.user_cache_dir("sharkrun"))


def open_binary(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise SharkrunError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path, limit: int = MAX_CHARACTERS) -> str:
    text = io.StringIO()
    with open_binary(path) as stream:
        for number, line in enumerate(lines(stream, str(path)), start=1):
            if not is_unicode(line):
                raise SharkrunError(f"{path} is not valid UTF-8 at line {number}: save it as UTF-8")
            text.write(line)
            if text.tell() > limit:
                raise SharkrunError(f"{path} is longer than the limit of {limit} characters")
    return text.getvalue()


def parse_object(text: str, name: str) -> dict[str, Any]:
    """Parses a JSON object. `name` is what errors call the text."""
    value = parse_json(text, name)
    if not isinstance(value, dict):
        raise SharkrunError(f"{name} must be a JSON object")
    return value


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise SharkrunError(f"{name} is nested too deeply") from None
    except json.JSONDecodeError as error:
        if not text.strip():
            raise SharkrunError(f"{name} is not valid JSON: it is empty") from error
        line = f"line {error.lineno}, " if "\n" in text else ""
        problem = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        raise SharkrunError(f"{name} is not valid JSON: {problem}") from error
    except ValueError as error:
        raise SharkrunError(f"{name} is not valid JSON: {error}") from error


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))
