"""Requests to one model server: paced, retried a bounded number of times, and silent about secrets."""

import json
import os
import re
import time
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import urllib3

from spillover.core.errors import ServerError, require, require_in
from spillover.models.addresses import without_secrets

TOKEN_VARIABLE = "SPILLOVER_TOKEN"
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
# Python servers answer 500 to whatever their model raises.
_REJECTION = re.compile(
    r"status (400|413|415|422)|status 500.*(batch|too many|too large|shape|dimension|fp16)", re.I | re.S
)
_JSON_LENGTH = "Inference-Header-Content-Length"
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30


class RejectedError(ServerError):
    """The server found fault with the request itself, so one of another form may do."""


class Connection:
    """`rate` is the most requests per second, retries included. `token_env` names a token's variable."""

    def __init__(self, url: str, timeout: float, retries: int, rate: float, token_env: str | None) -> None:
        require_in("A server's timeout", timeout, "(0, 3600]")
        require_in("A server's retries", retries, "[0, 20]")
        require_in("A server's rate", rate, "(0, inf]")
        token = os.environ.get(token_env or TOKEN_VARIABLE, "").strip()
        require(token or not token_env, "The environment variable that token_env names is not set.")
        require(token.isascii() and token.isprintable(), "The server's token must be one line of ASCII.")
        parts = urlsplit(url)
        self.url = without_secrets(url).rstrip("/").removesuffix("/infer")
        self.retries, self.rate = retries, rate
        self._query = f"?{parts.query}" if parts.query else ""
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        if parts.username is not None:
            self._headers = urllib3.make_headers(
                basic_auth=unquote(f"{parts.username}:{parts.password or ''}")
            )
        secrets = [token, parts.query, unquote(parts.password or parts.username or "")]
        secrets += [value for _, value in parse_qsl(parts.query)]
        secrets += [header.partition(" ")[2] for header in self._headers.values()]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._pool, self._next_turn = urllib3.PoolManager(retries=False, timeout=timeout), 0.0

    def request(self, path: str = "", body: object = None, binary: bytes = b"") -> tuple[Any, bytes]:
        """The JSON answer to a GET, or to a POST of `body`, and any raw tensors that follow it.

        `binary` is sent after the body. Redirects are not followed.
        """
        content, headers = None if body is None else json.dumps(body).encode(), dict(self._headers)
        if content:
            headers["Content-Type"] = "application/octet-stream" if binary else "application/json"
            headers |= {_JSON_LENGTH: str(len(content))} if binary else {}
            content += binary
        for attempt in range(self.retries + 1):
            time.sleep(max(self._next_turn - time.monotonic(), 0))
            self._next_turn, wait = time.monotonic() + 1 / self.rate, _FIRST_WAIT * 2**attempt
            try:
                response = self._pool.request(
                    "GET" if body is None else "POST",
                    self.url + path + self._query,
                    body=content,
                    headers=headers,
                )
                if response.status == 200:
                    length = int(response.headers.get(_JSON_LENGTH, len(response.data)))
                    return json.loads(response.data[:length]), response.data[length:]
                fault = f"status {response.status}: {response.data.decode(errors='replace')}"
                if response.status not in _WORTH_RETRYING:
                    break
                wait = max(wait, urllib3.Retry().get_retry_after(response) or 0)
            except (urllib3.exceptions.HTTPError, ValueError) as error:
                fault = f"{type(error).__name__}: {error}"
            self._next_turn = max(self._next_turn, time.monotonic() + min(wait, _LONGEST_WAIT))
        kind = RejectedError if _REJECTION.match(fault) else ServerError
        for secret in self._secrets:
            fault = fault.replace(secret, "***")
        advice = (
            f" Put its token in {TOKEN_VARIABLE}." if fault.startswith(("status 401", "status 403")) else ""
        )
        raise kind(
            f"{self.url} gave no answer in {attempt + 1} {'tries' if attempt else 'try'} "
            f"({' '.join(fault.split())[:200]}).{advice} Nothing was counted for it; the same "
            "command resumes."
        )
