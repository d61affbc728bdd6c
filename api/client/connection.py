"""A small HTTP client for a Parkade server. It reports every failure as a one-line ServerError."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import httpx
import msgspec

from api.config import values
from api.config.arguments import Flag, Given, read_values
from api.errors import CommandError, UsageError

DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "PARKADE_API_KEY"

_API_KEY = Flag("--api-key", "KEY", values.api_keys, "The server's key", f"`{KEY_VARIABLE}`", secret=True)
CLIENT_FLAGS = (Flag("--url", "URL", values.url, "The server's address", DEFAULT_URL), _API_KEY)


class ServerError(CommandError):
    """The server could not be reached, refused a request, or broke off an answer."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """A connection pool to one Parkade server. Threads may share it."""

    def __init__(self, url: str, keys: Sequence[str] = ()) -> None:
        """Create a client that authenticates with the first of `keys`, or else with the key in PARKADE_API_KEY."""
        self.url = url
        keys = keys or _keys_in_environment()
        with self._errors_explained():
            is_local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")
        self._http = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {keys[0]}"} if keys else {},
            timeout=httpx.Timeout(600, connect=10),  # A queued request is silent for minutes.
            limits=httpx.Limits(max_connections=None),
            trust_env=not is_local,  # An HTTP proxy cannot reach this machine's loopback address.
        )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Create a client from the parsed `--url` and `--api-key`, which `options` may have as `url` and `api_key`."""
        return cls(options.get("url", DEFAULT_URL), options.get("api_key", ()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def models(self) -> list[dict[str, Any]]:
        """Return the entries of `/v1/models`."""
        with self._open("GET", "/v1/models") as response:
            return list(msgspec.json.decode(response.read())["data"])

    def model(self, name: str | None = None) -> dict[str, Any]:
        """Return the named model's entry in `/v1/models`, or the first's.

        An unknown name raises UsageError, since the server would quietly use its first model instead.
        """
        by_name = {each["id"]: each for each in self.models()}
        if name is not None and name not in by_name:
            raise UsageError(f"the server has no model named {name!r}, only: {', '.join(by_name)}")
        return by_name[next(iter(by_name)) if name is None else name]

    def status(self) -> dict[str, Any]:
        with self._open("GET", "/status") as response:
            return dict(msgspec.json.decode(response.read()))

    def tokenize(self, text: str) -> list[int]:
        with self._open("POST", "/tokenize", {"content": text}) as response:
            return list(msgspec.json.decode(response.read())["tokens"])

    def post(self, path: str, body: Mapping[str, object] | None = None) -> bytes:
        with self._open("POST", path, body) as response:
            return response.read()

    @contextmanager
    def stream(self, path: str, body: Mapping[str, object]) -> Iterator[Iterator[dict[str, Any]]]:
        """Post a streaming request, and give the `with` block an iterator over the answer's JSON chunks.

        Leaving the block closes the connection, which cancels the request on the server.
        """
        with self._open("POST", path, {**body, "stream": True}) as response:
            yield _chunks(response)

    @contextmanager
    def _open(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        with self._errors_explained(), self._http.stream(method, path, json=body) as response:
            if not response.is_success:
                raise _refusal(response)
            yield response

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerError(f"no server answers at {self.url} ({error}); start one, or give --url") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ServerError(f"the connection to {self.url} failed: {error}") from None
        except (msgspec.DecodeError, LookupError, TypeError):
            raise ServerError(f"{self.url} does not answer as a Parkade server does") from None


def _keys_in_environment() -> Sequence[str]:
    text = os.environ.get(KEY_VARIABLE, "")
    givens = [Given(_API_KEY.name, text, KEY_VARIABLE)] if text.strip() else []
    return tuple(read_values(givens, [_API_KEY]).get(_API_KEY.field, ()))


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    is_whole = False
    for line in _lines(response):
        if line == b"data: [DONE]":
            is_whole = True
        elif line.startswith(b"data:"):
            chunk = msgspec.json.decode(line.removeprefix(b"data:"))
            if "error" in chunk:
                raise ServerError(chunk["error"]["message"], chunk["error"]["code"])
            yield chunk
    if not is_whole:
        raise ServerError("the server hung up before the answer was whole")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield the lines of a response, splitting at newlines only. httpx's own splitter also breaks at U+2028 and similar
    characters, which JSON leaves unescaped inside strings.
    """
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line.rstrip(b"\r") for line in lines)


def _refusal(response: httpx.Response) -> ServerError:
    try:
        error = msgspec.json.decode(response.read())["error"]
        advice = f" (set {KEY_VARIABLE})" if response.status_code == 401 else ""
        return ServerError(f"the server answered {response.status_code}: {error['message']}{advice}", error["code"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return ServerError(f"{response.url} answered {response.status_code} {response.reason_phrase}")
