"""Talks to a running vLLM server. Every failure becomes a `ToolError`."""

import ipaddress
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import requests

from ascend_spec.tools import ToolError

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_TOO_LONG = re.compile(r"context length|max_model_len|maximum model length")


class PromptTooLong(ToolError):
    """Signals that a prompt, with its reply, would not fit the server's context."""


class Client:
    def __init__(
        self, url: str, timeout: float, model: str | None = None, behind: "Client | None" = None
    ) -> None:
        """`behind` is the server whose metrics count, if `url` is that of a proxy."""
        self._behind = behind
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
        try:
            parts = urlsplit(self._url)
        except ValueError as error:
            raise ToolError(f"--url is not an address: {error}.") from error
        # Messages and reports leave out a password in the address.
        self.address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._timeout, self._model = timeout, model
        # A proxy would get the API key, and could not reach this machine's loopback anyway.
        self._proxies = {"no_proxy": parts.hostname} if _is_local(parts.hostname or "") else None
        key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def model(self) -> str:
        if self._model is not None:
            return self._model
        with (self._behind or self)._request("/v1/models") as response:
            return str(response.json()["data"][0]["id"])

    def metrics(self) -> str:
        with (self._behind or self)._request("/metrics") as response:
            return response.text

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._request(path, {"model": self.model, **body}) as response:
            return response.json()

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._request(path, {"model": self.model, "stream": True, **body}) as response:
            for line in response.iter_lines(chunk_size=None):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise ToolError(f"{self.address} failed a request: {_reason(event)}")
                    yield event
        raise ToolError(f"{self.address} ended a reply early.")

    @contextmanager
    def _request(self, path: str, body: Any = None) -> Iterator[requests.Response]:
        where = self.address + path
        try:
            with requests.request(
                "GET" if body is None else "POST",
                self._url + path,
                json=body,
                headers=self._headers,
                timeout=self._timeout,
                stream=True,
                proxies=self._proxies,  # type: ignore[arg-type]
            ) as response:
                if not response.ok:
                    message = f"{where} answered {response.status_code}: {_advice(response)}"
                    too_long = response.status_code == 400 and _TOO_LONG.search(message)
                    raise PromptTooLong(message) if too_long else ToolError(message)
                yield response
        except (requests.ConnectionError, requests.Timeout) as error:
            if isinstance(error, requests.Timeout) or "timed out" in str(error):
                raise ToolError(
                    f"{where} did not answer within {self._timeout:g} s. Raise --timeout."
                ) from error
            raise ToolError(f"cannot reach {self.address}. Is the server running?") from error
        except requests.exceptions.ChunkedEncodingError as error:
            raise ToolError(f"{self.address} ended a reply early.") from error
        except (requests.RequestException, ValueError, LookupError, TypeError) as error:
            cause = type(error).__name__
            raise ToolError(f"{where} is not a vLLM server's address ({cause}).") from error


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _advice(response: requests.Response) -> str:
    if response.status_code in (401, 403):
        return f"set {KEY_VARIABLES[0]} to the server's API key."
    if response.status_code == 429:
        return "too many requests. Lower --concurrency, or try later."
    try:
        return _reason(response.json())
    except ValueError:
        return response.reason


def _reason(body: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and key in body:
            body = body[key]
    return " ".join(str(body).split())[:300]
