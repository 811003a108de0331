"""Keeps secrets out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_SECRET_NAME = re.compile(r"secret|token|passw|credential|auth|cookie|key|connection_string", re.I)
_SHORTEST = 6  # masking anything shorter would garble the message


def redact_url(url: str) -> str:
    return _USER.sub("", url.partition("?")[0])


def redact(text: str, options: Mapping[str, Any], url: str = "") -> str:
    """A client's or server's message without the user names, passwords and queries of URLs, or known secrets."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    secrets = [*_secrets_in(options), *re.findall(r"://[^/:]*:([^/]*)@", url), url.partition("?")[2]]
    secrets += [os.environ.get(name, "") for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret.strip()) >= _SHORTEST:
            text = text.replace(secret.strip(), "***").replace(unquote(secret), "***")
    return text


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
