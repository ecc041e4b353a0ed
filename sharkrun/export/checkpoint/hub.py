"""Downloads from the Hugging Face hub, which may be slow, busy or out of reach.

The hub's client sets no timeout on some requests, and retries only some of them. Hooks on its
HTTP session give every request a timeout, and one rule for a busy hub.
"""

import email.utils
import errno
import glob
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from sharkrun.errors import SharkrunError

T = TypeVar("T")

CACHED_TIMEOUT = 3.0  # Seconds that the hub gets to answer, when the cache could serve instead.
MAX_ATTEMPTS = 5
MAX_WAIT = 300  # Seconds before a retry. The hub counts its rate limits over five minutes.
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
_SIGN_IN = "set HF_TOKEN or run `hf auth login`"
_log = logging.getLogger("sharkrun")


class Repository:
    """A model on the hub, whose files are downloaded into the hub's cache."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._retry_at = 0.0  # By `time.monotonic`. No request is sent before this.
        self._backoff = 1.0  # The next wait, if the hub does not say how long.
        self._busy_response: Any = None

    def open(
        self, revision: str | None, names: Sequence[str], is_usable: Callable[[Path], bool]
    ) -> Path:
        """Downloads those of the files that exist, and returns the folder of their commit.

        If the hub fails, a folder in the cache serves at once, provided that it `is_usable`.
        """
        cached = self._cached(revision, names)
        if cached is None or not is_usable(cached):
            # Ask first, since a download hides the hub's failure if any folder is cached.
            self._retrying(revision, lambda: self._look_up(revision, constants.HF_HUB_ETAG_TIMEOUT))
        elif huggingface_hub.is_offline_mode():
            return cached
        else:
            try:
                with self._hooks():
                    self._look_up(revision, CACHED_TIMEOUT)
            except hub_errors.RevisionNotFoundError as error:
                raise SharkrunError(_explain(self._model, revision, error)) from error
            except Exception as error:  # The client passes on its HTTP library's own errors too.
                _log.warning("Using the cached %s: %s", self._model, _failure(error))
                return cached
        commit = self._retrying(revision, lambda: self._commit_of(revision, names[0]))
        return self.download(commit or revision, names)

    def download(self, revision: str | None, names: Sequence[str]) -> Path:
        """Downloads those of the files that exist and are not cached, and returns their folder."""
        return self._retrying(revision, lambda: self._snapshot(revision, names, is_local=False))

    def is_cached(
        self, revision: str | None, names: Sequence[str], is_usable: Callable[[Path], bool]
    ) -> bool:
        """Whether the cache has a folder with which `open` could do without the hub."""
        cached = self._cached(revision, names)
        return cached is not None and is_usable(cached)

    def read(self, revision: str | None, name: str, start: int, count: int) -> tuple[bytes, int]:
        """Returns up to `count` bytes of a file from `start`, and its size. Nothing is cached."""

        def request() -> tuple[bytes, int]:
            url = huggingface_hub.hf_hub_url(self._model, name, revision=revision)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
            session = huggingface_hub.get_session()
            with session.stream("GET", url, headers=headers, follow_redirects=True) as response:
                if response.status_code == HTTPStatus.NOT_FOUND:
                    raise SharkrunError(f"{self._model} has no file {name}: check its spelling")
                hf_raise_for_status(response)
                size = response.headers.get("Content-Range", "").rpartition("/")[2]
                if response.status_code != HTTPStatus.PARTIAL_CONTENT or not size.isdecimal():
                    raise SharkrunError(
                        f"{constants.ENDPOINT} does not send parts of {name}: download the file"
                    )
                return next(response.iter_bytes(count), b""), int(size)

        return self._retrying(revision, request)

    def listing(self, commit: str) -> set[str]:
        """Names the commit's files, or none if the cache has no list and the hub did not answer."""
        try:
            tree = huggingface_hub.get_cached_repo_tree(self._model, revision=commit)
        except hub_errors.CachedRepoTreeNotFoundError:
            return set()
        return {each.path for each in tree}

    def _cached(self, revision: str | None, names: Sequence[str]) -> Path | None:
        with suppress(OSError, ValueError):  # Asking the hub then gives the reason.
            return self._snapshot(revision, names, is_local=True)
        return None

    def _look_up(self, revision: str | None, timeout: float) -> None:
        huggingface_hub.HfApi().model_info(self._model, revision=revision, timeout=timeout)

    def _commit_of(self, revision: str | None, name: str) -> str | None:
        """Downloads a file, if it exists, and returns the commit that it came from.

        The hub's API names a commit too, but a mirror's may name one that it has not copied yet.
        """
        try:
            path = huggingface_hub.hf_hub_download(self._model, name, revision=revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        return Path(path).parents[name.count("/")].name

    def _snapshot(self, revision: str | None, names: Sequence[str], is_local: bool) -> Path:
        patterns = [glob.escape(name) for name in names]
        self._busy_response = None
        folder = huggingface_hub.snapshot_download(
            self._model, revision=revision, allow_patterns=patterns, local_files_only=is_local
        )
        if self._busy_response is not None:  # The client hides that if any file is cached.
            hf_raise_for_status(self._busy_response)
        return Path(folder)

    def _retrying(self, revision: str | None, action: Callable[[], T]) -> T:
        attempts_left = MAX_ATTEMPTS
        while True:
            attempts_left -= 1
            try:
                with self._hooks():
                    return action()
            except SharkrunError:
                raise
            except Exception as error:  # The client passes on its HTTP library's own errors too.
                if not attempts_left or _status(error) not in _BUSY_STATUSES:
                    raise SharkrunError(_explain(self._model, revision, error)) from error

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        hooks = huggingface_hub.get_session().event_hooks
        hooks["request"].append(self._before_request)
        hooks["response"].append(self._after_response)
        try:
            yield
        finally:
            hooks["request"].remove(self._before_request)
            hooks["response"].remove(self._after_response)

    def _before_request(self, request: Any) -> None:
        """Waits for as long as the hub asked, and gives the request a timeout if it has none."""
        wait = self._retry_at - time.monotonic()
        if wait > MAX_WAIT:
            raise SharkrunError(
                f"cannot download {self._model}: Hugging Face is busy, and asks for a wait of "
                f"{wait:.0f} s, over the limit of {MAX_WAIT} s: try again then"
            )
        if wait > 0:
            _log.warning("Hugging Face is busy: trying again in %.0f s", wait)
            time.sleep(wait)
        request.extensions["timeout"] = {
            stage: seconds or constants.HF_HUB_ETAG_TIMEOUT
            for stage, seconds in request.extensions["timeout"].items()
        }

    def _after_response(self, response: Any) -> None:
        """Raises if the hub is busy, so that the client does not start retries of its own."""
        if response.status_code not in _BUSY_STATUSES:
            return
        wait = _asked_wait(response.headers)
        if wait is None:
            wait = self._backoff
            self._backoff = min(2 * self._backoff, 8)
        self._retry_at = max(self._retry_at, time.monotonic() + wait)
        response.read()
        self._busy_response = response
        hf_raise_for_status(response)


def _asked_wait(headers: Mapping[str, str]) -> float | None:
    """Reads the seconds to wait from Retry-After, a number or a date, or else from RateLimit."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, then what caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: Exception) -> int | None:
    """Gives the HTTP status behind an error, if the hub answered at all."""
    for cause in _causes(error):
        if isinstance(cause, hub_errors.HfHubHTTPError):
            return cause.response.status_code
    return None


def _failure(error: Exception) -> str:
    """Says in a few words how a request failed."""
    *_, first_cause = _causes(error)
    if status := _status(error):
        return f"{constants.ENDPOINT} answered with HTTP {status}"
    if isinstance(first_cause, TimeoutError):
        return f"{constants.ENDPOINT} did not answer in time"
    return str(first_cause).strip().partition("\n")[0] or type(first_cause).__name__


def _explain(model: str, revision: str | None, error: Exception) -> str:
    """Turns an error of the hub's client into a line that says what to do."""
    if isinstance(error, hub_errors.HFValidationError):
        return f"{model} is neither a folder nor a Hugging Face id"
    if isinstance(error, hub_errors.GatedRepoError):
        return (
            f"{model} is gated: ask for access on its Hugging Face page, "
            f"then {_SIGN_IN} with that account's token"
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{model} has no revision {revision or 'main'}: name a branch, a tag or a commit"
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return (
            f"{model} is not a folder, and cannot be downloaded from Hugging Face: "
            f"check its spelling, and if it is private, {_SIGN_IN}"
        )
    if huggingface_hub.is_offline_mode():
        return (
            f"{model} is not a folder, and the hub's cache lacks files of its revision "
            f"{revision or 'main'}: unset HF_HUB_OFFLINE to download them"
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return (
            f"cannot write {model} to {constants.HF_HUB_CACHE} ({error.strerror}): "
            "make room there, or set HF_HUB_CACHE to another folder"
        )
    status = _status(error)
    if status in (401, 403):
        advice = f"{_SIGN_IN}, with a token that may read it"
    elif status in _BUSY_STATUSES:
        advice = "it is busy or down, so try again later"
    else:
        advice = "check the network, and the space in the hub's cache"
    return f"{model} is not a folder, and cannot be downloaded ({_failure(error)}): {advice}"
