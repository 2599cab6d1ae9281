"""Runs apps as containers of a Docker engine.

All that we create carries our manager id and an instance in its labels. Whatever has our id and
an instance that nobody holds is an orphan, and one routine removes it, be it after a stop, a
failed start, a crash, or a call that the engine finished after we had given up on it.
"""

import asyncio
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, cast

from docker import APIClient
from docker.types import Mount

from tollhouse.proxy.config.file import Config
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.core.logs import log
from tollhouse.proxy.core.tasks import cancel, finish
from tollhouse.proxy.launcher.load_store import LoadStore
from tollhouse.proxy.launcher.runtimes.base import Launch, Package, Progress
from tollhouse.proxy.launcher.runtimes.docker_container import (
    Container,
    create_container,
    image_labels,
)
from tollhouse.proxy.launcher.runtimes.docker_engine import Engine, if_present
from tollhouse.proxy.launcher.runtimes.docker_firewall import Firewall
from tollhouse.proxy.launcher.runtimes.docker_images import Images
from tollhouse.proxy.launcher.runtimes.docker_networks import (
    Link,
    Networks,
    find_link,
    join,
    remove_network,
)
from tollhouse.proxy.launcher.runtimes.docker_place import Place, find_place
from tollhouse.proxy.launcher.runtimes.images import image_package
from tollhouse.proxy.launcher.runtimes.volumes import app_directory, make_volume, volume_path

_MANAGER = "tollhouse.manager"
_APP = "tollhouse.app"
_INSTANCE = "tollhouse.instance"
_SWEEP_SECONDS = 30


class DockerRuntime:
    def __init__(
        self, config: Config, store: LoadStore, needed_images: Callable[[], Collection[str] | None]
    ) -> None:
        self._config = config
        self._settings = settings = config.containers
        self._manager_id = store.manager_id
        self._adoptable = store.adoptable
        self._engine = Engine(settings.engine_seconds)
        self._images = Images(self._engine, store, settings.pull_stall_seconds, needed_images)
        bridge_prefix = f"th{store.manager_id[:6]}"
        helper = secrets.token_hex(6)
        self._held = {helper}
        self._released: set[str] = set()  # adoptable by the store's account, but since stopped
        self._networks = Networks(settings.subnet, bridge_prefix)
        self._firewall = Firewall(
            bridge_prefix,
            settings.manager_port,
            f"tollhouse-firewall-{helper}",
            self._labels("", helper),
        )
        self._place: Place | None = None
        self._settling = asyncio.Lock()
        self._sweeping: dict[str, asyncio.Lock] = {}
        self._sweeper: asyncio.Task[None] | None = None
        self._sweep_due = asyncio.Event()

    def open(self) -> None:
        self._sweeper = asyncio.create_task(self._sweep_now_and_then())

    async def prepare(self, load: Load, progress: Progress) -> Package:
        await asyncio.to_thread(self._check_volumes, load)
        image = await self._images.fetch(load, progress)
        package = await image_package(load, image_labels(image), self._config.limits, image)
        await self._settle()
        return package

    async def start(self, launch: Launch) -> Container:
        place = await self._settle()
        await self._sweep(launch.load.name)  # an orphan may still be writing to the volumes
        self._held.add(launch.instance)
        try:
            link = await finish(
                self._engine.call("make the app's network", partial(self._link, launch, place))
            )
            url = await launch.open_self_routes(link.manager_address, link.app_address)
            await finish(
                self._engine.call("start the container", partial(self._run, launch, link, url))
            )
        except BaseException:
            with suppress(LoadError):
                await finish(self._release(launch))
            raise
        return self._container(launch, link)

    async def adopt(self, launch: Launch) -> Container | None:
        place = await self._settle()

        def find(client: APIClient) -> Link | None:
            with if_present():
                if client.inspect_container(_name(launch))["State"]["Running"]:
                    link = find_link(client, _name(launch), place)
                    join(client, link)
                    return link
            return None

        link = await self._engine.call("look for the app's container", find)
        if link is None:
            return None
        await launch.open_self_routes(link.manager_address, link.app_address)
        self._held.add(launch.instance)
        return self._container(launch, link)

    async def close(self) -> None:
        await cancel([self._sweeper])
        self._released |= self._adoptable()
        try:
            await self._sweep_all()
            if self._place and self._settings.firewall:
                removal = partial(self._firewall.remove, place=self._place)
                await self._engine.call("remove the firewall", removal)
        except LoadError as error:
            log("engine_not_cleared", error=str(error))

    async def _settle(self) -> Place:
        """Learns where we are and raises the firewall, before any app can run."""

        def work(client: APIClient) -> Place:
            place = find_place(client)
            if self._settings.firewall:
                self._firewall.install(client, place)
            return place

        async with self._settling:
            if self._place is None:
                self._place = await self._engine.call("set up the firewall", work)
            return self._place

    def _check_volumes(self, load: Load) -> None:
        for volume in load.parsed_volumes():
            volume_path(app_directory(self._config.state_dir, load.name), volume)

    def _link(self, launch: Launch, place: Place, client: APIClient) -> Link:
        # A network that we join must be internal, or the engine might make it our default route
        # and move our published ports to it. Such an app gets a second network for its way out.
        name, labels = _name(launch), self._labels(launch.load.name, launch.instance)
        internal = place.joins or not launch.load.egress
        link = Link(name, self._networks.create(client, name, labels, internal=internal), place)
        join(client, link)
        return link

    def _run(self, launch: Launch, link: Link, manager_url: str, client: APIClient) -> None:
        load, labels = launch.load, self._labels(launch.load.name, launch.instance)
        directory = app_directory(self._config.state_dir, load.name)
        mounts = [
            Mount(
                volume.destination,
                str(link.place.on_host(make_volume(directory, volume))),
                type="bind",
                read_only=volume.read_only,
            )
            for volume in load.parsed_volumes()
        ]
        create_container(
            client,
            launch,
            link,
            image=cast(dict[str, Any], launch.package.content),
            manager_url=manager_url,
            labels=labels,
            mounts=mounts,
            settings=self._settings,
        )
        if link.place.joins and load.egress:
            self._networks.create(client, f"{link.name}-out", labels, internal=False)
            client.connect_container_to_network(link.name, f"{link.name}-out")
        client.start(link.name)

    def _container(self, launch: Launch, link: Link) -> Container:
        release = partial(self._release, launch)
        labels = self._labels("", launch.instance)  # of any helper
        return Container(self._engine, launch, link, labels, self._settings.stop_seconds, release)

    def _labels(self, app: str, instance: str) -> dict[str, str]:
        return {_MANAGER: self._manager_id, _APP: app, _INSTANCE: instance}

    async def _release(self, launch: Launch) -> None:
        self._held.discard(launch.instance)
        self._released = (self._released | {launch.instance}) & self._adoptable()
        await self._sweep(launch.load.name)
        self._sweep_due.set()  # for its image

    async def _sweep_now_and_then(self) -> None:
        while True:
            self._sweep_due.clear()
            with suppress(LoadError):  # an app that needs the engine reports its absence
                await self._sweep_all()
                await self._images.remove_unneeded()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await self._sweep_due.wait()

    async def _sweep_all(self) -> None:
        containers, networks = await self._orphans()
        for app in {orphan["Labels"][_APP] for orphan in containers + networks}:
            await self._sweep(app)

    async def _sweep(self, app: str) -> None:
        def remove(client: APIClient) -> None:
            for container in containers:
                with if_present():
                    client.remove_container(container["Id"], v=True, force=True)
            for network in networks:
                remove_network(client, network["Id"])

        async with self._sweeping.setdefault(app, asyncio.Lock()):
            containers, networks = await self._orphans(f"{_APP}={app}")
            if containers or networks:
                await finish(self._engine.call("remove the app's container", remove))

    async def _orphans(self, *labels: str) -> tuple[list[Any], list[Any]]:
        ours: dict[str, Any] = {"label": [f"{_MANAGER}={self._manager_id}", *labels]}
        containers, networks = await self._engine.call(
            "list containers",
            lambda c: (c.containers(all=True, filters=ours), c.networks(filters=ours)),
        )
        kept = self._held | (self._adoptable() - self._released)

        def orphaned(labels: dict[str, str], names: list[str]) -> bool:
            # An image committed from our container passes its labels on, but not its name.
            instance = labels[_INSTANCE]
            return instance not in kept and any(instance in name for name in names)

        return (
            [found for found in containers if orphaned(found["Labels"], found["Names"] or [])],
            [found for found in networks if orphaned(found["Labels"], [found["Name"]])],
        )


def _name(launch: Launch) -> str:
    """Of the container, and of its network."""
    return f"tollhouse-{launch.load.name[:32]}-{launch.instance}"
