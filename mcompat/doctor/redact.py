"""Keep credentials out of a report, which users paste into public bug trackers."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any, TypeVar

T = TypeVar("T")

_MASK = "***"
_SECRET = r"(?:TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(?:API|ACCESS|PRIVATE)[_-]?KEY)"
_SECRET_VARIABLE = re.compile(rf"(?:{_SECRET}|(?:^|_)(?:KEY|PAT|PASS|AUTH))(?:_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # masking a value such as "1" or "false" would garble the report

_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)\S*(?=@)",  # user and password, which may hold an unescaped "@" or "/"
        r"(://[^\s?]*\?)[^\s'\"]+",  # the query of a signed URL
        r"(://[^\s/]+/t/)[^\s/]+",  # conda's form of a token
        rf"({_SECRET}['\"]?(?:=| *[:=] *(?=['\"]))['\"]?)[^\s'\",]{{{_SHORTEST_SECRET},}}",
        r"(\bBearer +|\bAuthorization['\"]?: *['\"]?(?:Basic|Token) +)[^\s'\",]{8,}",
        r"()(?<![\w-])(?:hf_[a-z0-9]{30,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|(?:glpat|pypi|nvapi|sk)-[\w-]{20,})",
    )
]


def redacted(record: T) -> T:
    """A copy of a record, list or string with every credential masked."""
    secrets = {v for name, v in os.environ.items() if _SECRET_VARIABLE.search(name) and len(v) >= _SHORTEST_SECRET}
    # A variable such as SECRET_DIR holds a place, and masking that would spoil every path below it.
    longest_first = sorted((secret for secret in secrets if not os.path.exists(secret)), key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            for secret in longest_first:
                value = value.replace(secret, _MASK)
            for pattern in _PATTERNS:
                value = pattern.sub(rf"\g<1>{_MASK}", value)
            return value
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [clean(item) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **clean(vars(value)))
        return value

    result: T = clean(record)
    return result
