"""Turns the labels of a verified image into a package."""

import asyncio
from collections.abc import Mapping

from tollhouse.manifest.label import read_labels
from tollhouse.manifest.oci import split_reference
from tollhouse.proxy.config.loads import Load
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.launcher.runtimes.base import Package


async def image_package(
    load: Load, labels: Mapping[str, str] | None, limits: Limits, content: object = None
) -> Package:
    manifest = await asyncio.to_thread(
        read_labels, labels, max_bytes=limits.label_bytes, max_depth=limits.label_depth
    )
    return Package(load.image, split_reference(load.image)[1], manifest, content)
