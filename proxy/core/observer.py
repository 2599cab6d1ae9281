"""Counts and logs a worker's requests, many at a time: that costs far less than one by one."""

import asyncio

from tollhouse.proxy.core.logs import RequestRecord, log_requests
from tollhouse.proxy.core.metrics import Tally

_EVERY_SECONDS = 0.05


class Observer:
    def __init__(self, tally: Tally, logs_requests: bool) -> None:
        self._tally = tally
        self._logs_requests = logs_requests
        self._records: list[RequestRecord] = []

    def observe(self, record: RequestRecord) -> None:
        if not self._records:
            asyncio.get_running_loop().call_later(_EVERY_SECONDS, self.flush)
        self._records.append(record)

    def flush(self) -> None:
        records, self._records = self._records, []
        self._tally.count(records)
        if self._logs_requests:
            log_requests(records)
