"""Talks to a running vLLM server. Every failure becomes a `ToolError`."""

import hashlib
import ipaddress
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import requests

from ascend_spec.tools import ToolError
from ascend_spec.tools.secrecy import Secrets

KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_TOO_LONG = re.compile(r"context length|max_model_len|maximum model length")
_NAN = re.compile("logits held NaN|not JSON compliant: nan")
_NAN_COUNTER = re.compile(r'^ascend_spec:failed_requests_total\{cause="nan"\} (\S+)', re.MULTILINE)
_UNCLEAR = "--url is not a clear address. In a password, write / as %2F, and so for ? # , and @."


class TargetGaveNan(ToolError):
    """Signals that a request failed, because the served model's logits held NaN."""


class PromptTooLong(ToolError):
    """Signals that a prompt, with its reply, would not fit the server's context."""


class Client:
    def __init__(self, urls: str, timeout: float, model: str | None = None) -> None:
        """`urls` is a server's address, or a proxy's and those of the decode nodes behind it."""
        url, *others = urls.split(",")
        if any("@" in other and "://" not in other for other in others):
            raise ToolError(_UNCLEAR)  # The comma may be a password's.
        self.behind = [Client(other.strip(), timeout) for other in others]
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_clear = "@" not in parts.path + parts.query + parts.fragment and parts.port != 0
        except ValueError:
            is_clear = False
        if not is_clear:
            raise ToolError(_UNCLEAR)
        path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
        self._url, self._query = f"{parts.scheme}://{parts.netloc}{path}", parts.query
        # For messages and reports. Any other part of an address can hold a secret.
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        if path:  # Servers behind one gateway still need names of their own.
            self.address += f"/<path {hashlib.sha256(path.encode()).hexdigest()[:3]}>"
        self._timeout, self._model, self._lock = timeout, model, threading.Lock()
        self._nans: float | None = None  # The nodes' requests that ended so, and are accounted for.
        # A proxy would get the API key, and could not reach this machine's loopback anyway.
        self._proxies = {"no_proxy": parts.hostname} if _is_local(parts.hostname or "") else None
        key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    @property
    def servers(self) -> list["Client"]:
        """Returns those whose counters count."""
        return self.behind or [self]

    @cached_property
    def model(self) -> str:
        return self._model or str(self.model_card["id"])

    @cached_property
    def model_card(self) -> dict[str, Any]:
        with self.servers[0]._request("/v1/models") as response:
            return dict(response.json()["data"][0], program=response.headers.get("Server"))

    @property
    def may_hide_the_plugin(self) -> bool:
        """Returns whether a frontend may be vLLM's Rust one, which exports none of our series."""
        return any("uvicorn" not in str(each.model_card["program"]) for each in self.servers)

    def metrics(self) -> str:
        return "\n".join(server.own_metrics() for server in self.servers)

    def own_metrics(self) -> str:
        with self._request("/metrics") as response:
            return response.text

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._naming_nan(), self._request(path, {"model": self.model, **body}) as response:
            return response.json()

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._naming_nan():
            yield from self._events(path, body)

    @contextmanager
    def _naming_nan(self) -> Iterator[None]:
        """Asks the decode nodes why a request failed, as the host's proxy drops their errors."""
        with self._lock:
            if self.behind and self._nans is None:
                self._nans = self._count_nans()
        try:
            yield
        except ToolError as error:
            with self._lock:
                if (
                    self._nans is None
                    or type(error) is not ToolError
                    or self._count_nans() <= self._nans
                ):
                    raise
                self._nans += 1
            raise TargetGaveNan("the target model's logits held NaN.") from error

    def _count_nans(self) -> float:
        return sum(map(float, _NAN_COUNTER.findall(self.metrics())))

    def _events(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._request(path, {"model": self.model, "stream": True, **body}) as response:
            for line in response.iter_lines(chunk_size=None):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        message = f"{self.address} failed a request: {_reason(event)}"
                        raise TargetGaveNan(message) if _NAN.search(message) else ToolError(message)
                    yield event
        raise ToolError(f"{self.address} ended a reply early.")

    @contextmanager
    def _request(self, path: str, body: Any = None) -> Iterator[requests.Response]:
        where = self.address + path
        try:
            with requests.request(
                "GET" if body is None else "POST",
                self._url + path,
                params=self._query,
                json=body,
                headers=self._headers,
                timeout=self._timeout,
                stream=True,
                proxies=self._proxies,  # type: ignore[arg-type]
            ) as response:
                if not response.ok:
                    message = f"{where} answered {response.status_code}: {_advice(response)}"
                    if _NAN.search(message):
                        raise TargetGaveNan(message)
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
    if response.status_code == 404 and response.request.method == "GET":
        return "if this is a proxy, give PROXY_URL,DECODE_NODE_URL."
    try:
        return _reason(response.json())
    except ValueError:
        return response.reason


def _reason(body: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and key in body:
            body = body[key]
    # What follows a quote or a bracket may be the request's own text.
    words = re.sub(r"""(?<!\w)['"`{\[].*""", "...", " ".join(str(body).split()))
    return Secrets().hide(words)[:300]
