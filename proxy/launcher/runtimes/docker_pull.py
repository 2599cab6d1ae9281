"""Pulls an image by digest: with progress, a deadline for stalls, and cancellation."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import requests
from docker import APIClient

from tollhouse.manifest.oci import split_reference
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.launcher.runtimes.base import Progress
from tollhouse.proxy.launcher.runtimes.docker_engine import Engine, if_present

_REPORT_SECONDS = 0.1


async def fetch_image(
    engine: Engine, load: Load, progress: Progress, stall_seconds: float
) -> tuple[dict[str, Any], str | None]:
    """The image, which the engine has checked against the digest; and its name, if we pulled it."""
    pull = _Pull(load)
    task = asyncio.create_task(engine.call("pull the image", pull.run))
    try:
        while not (await asyncio.wait([task], timeout=_REPORT_SECONDS))[0]:
            if pull.total:
                progress(pull.downloaded, pull.total)
            if time.monotonic() - pull.moved > stall_seconds:
                raise LoadError(f"the pull made no progress for {stall_seconds:g} s")
        return task.result()
    except LoadError as error:
        # A registry's complaint, which the engine relays, may repeat what it was sent.
        secret = load.registry_auth.password if load.registry_auth else None
        raise LoadError(str(error).replace(secret, "…") if secret else str(error)) from None
    finally:
        task.cancel()
        pull.abandon()


class _Pull:
    def __init__(self, load: Load) -> None:
        self.downloaded = 0
        self.total = 0
        self.moved = time.monotonic()
        self._load = load
        self._layers: dict[str, tuple[int, int]] = {}
        self._response: requests.Response | None = None
        self._abandoned = False

    def run(self, client: APIClient) -> tuple[dict[str, Any], str | None]:
        repository, digest = split_reference(self._load.image)
        reference = f"{repository}@{digest}"
        # The digest pins it, so a copy at hand is as good, and a restart needs no registry.
        with if_present():
            return _inspect(client, reference), None
        auth = self._load.registry_auth
        credentials = {"username": auth.username, "password": auth.password} if auth else None
        client.hooks["response"].append(self._hold)
        events = client.pull(repository, digest, stream=True, decode=True, auth_config=credentials)
        client.hooks["response"].clear()
        for event in events:
            self._note(event)
        return _inspect(client, reference), reference

    def abandon(self) -> None:
        """Hangs up, which is how the engine is told to cancel a pull."""
        self._abandoned = True
        if self._response is not None:
            with suppress(OSError, RuntimeError, ValueError):  # it had ended already
                self._response.raw.shutdown()

    def _hold(self, response: requests.Response, **_: object) -> None:
        self._response = response
        if self._abandoned:
            self.abandon()

    def _note(self, event: dict[str, Any]) -> None:
        if problem := event.get("errorDetail", {}).get("message") or event.get("error"):
            raise LoadError(f"cannot pull the image: {problem}")
        layer, status = event.get("id", ""), event.get("status")
        before = now = self._layers.get(layer, (0, 0))
        if status == "Downloading":
            detail = event.get("progressDetail", {})
            now = detail.get("current", 0), max(detail.get("total", 0), detail.get("current", 0))
        elif status in ("Download complete", "Pull complete"):
            now = before[1], before[1]
        self._layers[layer] = now
        self.downloaded += now[0] - before[0]
        self.total += now[1] - before[1]
        # With the containerd image store, an engine repeats its last report while it is stalled.
        if now != before or status not in ("Downloading", "Waiting"):
            self.moved = time.monotonic()


def _inspect(client: APIClient, reference: str) -> dict[str, Any]:
    return dict(client.inspect_image(reference))  # type: ignore[no-untyped-call]
