"""How often a request is made again, and how long we wait before that."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TypeVar

from xlarray.engine.interrupts import next_interrupt, passing_on_interrupts
from xlarray.errors import Error

Result = TypeVar("Result")

# One of these comes before each further attempt, unless the server asks for a longer pause.
PAUSES_SECONDS = 0.25, 0.5, 1, 2, 4
# This bounds all pauses of one request. The Hub counts requests in windows of five minutes.
MAX_WAIT_SECONDS = 360
_TRANSIENT = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS


class StatusError(Exception):
    """A server answered with an error. The names of its headers are in lower case."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answered with {status}")
        self.status = status
        self.may_pass = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT
        self.wait_seconds = _asked_wait(status, headers) if self.may_pass else 0


def patiently(request: Callable[[], Result], is_first: bool = False) -> Result:
    """Make a request until it succeeds, or raise its last error.

    If the first request of all gets no answer, that is more likely a mistake than a mishap.
    """
    interrupted, waited = next_interrupt(), 0.0
    with passing_on_interrupts():
        for pause in PAUSES_SECONDS:
            try:
                return request()
            except (Error, ValueError):
                raise
            except Exception as error:
                if isinstance(error, StatusError):
                    pause, may_pass = max(pause, error.wait_seconds), error.may_pass
                else:
                    may_pass = not is_first
                waited += pause
                if not may_pass or waited > MAX_WAIT_SECONDS or interrupted.wait(pause):
                    raise
        return request()


def _asked_wait(status: int, headers: Mapping[str, str]) -> float:
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if (until := _timestamp(asked)) is not None:
        # The server's clock may differ from ours.
        return max(until - (_timestamp(headers.get("date", "")) or time.time()), 0)
    # The Hub tells when its window of requests ends, as in `RateLimit: "api";r=0;t=55`.
    window = re.search(r"\br=0; ?t=([0-9]+)", headers.get("ratelimit", ""))
    return float(window[1]) + 1 if window and status == HTTPStatus.TOO_MANY_REQUESTS else 0


def _timestamp(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if fields := email.utils.parsedate_tz(date):
            return email.utils.mktime_tz(fields)
    return None
