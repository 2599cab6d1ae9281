"""Calls the engine through its blocking SDK without ever holding up the event loop or our exit."""

import asyncio
import concurrent.futures
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import requests
import urllib3
from docker import APIClient
from docker.errors import APIError, DockerException, NotFound
from docker.utils import kwargs_from_env

from tollhouse.proxy.config.loads import LoadError

T = TypeVar("T")


class Engine:
    def __init__(self, timeout: float) -> None:
        self._timeout = math.ceil(timeout)
        self._version: str | None = None

    async def call(self, doing: str, work: Callable[[APIClient], T]) -> T:
        """Runs `work`. If this is cancelled it runs on, unobserved. `doing` ends "cannot …"."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                with self._client(doing) as client:
                    result = work(client)
                outcome.set_result(result)
            except Exception as error:
                outcome.set_exception(error)

        # Not a pool: stalled calls would fill it, and the interpreter would wait for it at exit.
        threading.Thread(target=run, name="engine", daemon=True).start()
        return await asyncio.wrap_future(outcome)

    @contextmanager
    def _client(self, doing: str) -> Iterator[APIClient]:
        try:
            # One for each call, since a client is not safe to share between threads.
            client = APIClient(version=self._version, timeout=self._timeout, **kwargs_from_env())
            with client:
                self._version = client.api_version
                yield client
        except APIError as error:
            raise LoadError(f"cannot {doing}: {error.explanation}") from error
        except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
            self._version = None  # it may come back as another version
            where = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
            raise LoadError(
                f"cannot {doing}: no answer from the Docker engine at {where} ({_root(error)})"
            ) from error
        except OSError as error:
            raise LoadError(f"cannot {doing}: {error}") from error


def if_present() -> suppress:
    return suppress(NotFound)


def _root(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
