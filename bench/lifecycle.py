"""How long loads and restarts take, with 1 and with 20 apps.

It needs an engine and a registry: `tests/with-engine .venv/bin/python -m bench.lifecycle`.
Each time runs until the app has answered a paid call. The image is a 2 MB busybox server.
"""

import os
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import docker
from docker.types import IPAMConfig, IPAMPool

from bench.rig import print_table
from tests.support.apps import LoadedApp
from tests.support.engine import Engine
from tests.support.manager import Manager, eventually

COUNTS = (1, 20)
ROUNDS = 3


def await_serving(apps: list[LoadedApp], credits: int) -> None:
    for app in apps:
        eventually(app.outcome, 300)
        assert app.pay(credits).status == 200


def measure(engine: Engine, manager: Manager, count: int, seconds: dict[str, list[float]]) -> None:
    @contextmanager
    def timed(step: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds[step].append(time.perf_counter() - began)

    images = [engine.publish(5000) for _ in range(count)]
    dearer = engine.publish(9000)
    first, *others = apps = [LoadedApp(manager, engine) for _ in images]
    manager.start()
    with timed("Pull and load them all"):
        for app, image in zip(apps, images, strict=True):
            app.request_load(image)
        await_serving(apps, 5000)
    with timed("Pull and reprice one of them"):
        first.request_load(dearer)
        await_serving([first], 9000)
    eventually(lambda: len(first.leftovers()) == 2)

    def start() -> None:
        manager.start()
        await_serving([first], 9000)
        await_serving(others, 5000)

    manager.kill()
    with timed("Start after a crash, adopting them"):
        start()
    with timed("Stop on SIGTERM"):
        manager.stop()
    with timed("Start after SIGTERM"):
        start()


def engine_alone(engine: Engine, count: int, seconds: dict[str, list[float]]) -> None:
    """The least that the engine takes: as many networks and containers, all asked for at once."""
    image = engine.publish(5000)
    names = [f"alone-{secrets.token_hex(6)}" for _ in range(count)]

    def start(number: int) -> None:
        with closing(docker.from_env()) as client:
            ipam = IPAMConfig(pool_configs=[IPAMPool(f"10.254.{number}.0/29")])
            client.networks.create(name := names[number], ipam=ipam)
            options = {"environment": {"PORT": "8000"}, "init": True, "detach": True}
            client.containers.run(image, name=name, network=name, **options)

    def stop(number: int) -> None:
        with closing(docker.from_env()) as client:
            client.api.stop(names[number])
            client.api.remove_container(names[number])
            client.api.remove_network(names[number])

    with closing(docker.from_env()) as client:
        client.api.pull(image)
    for step in (start, stop):
        began = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(step, range(count)))
        seconds[f"The engine alone: {step.__name__}"].append(time.perf_counter() - began)


def main() -> None:
    if not os.environ.get("REGISTRY"):
        raise SystemExit(__doc__)
    engine = Engine()
    results: dict[int, dict[str, list[float]]] = {count: defaultdict(list) for count in COUNTS}
    for _ in range(ROUNDS):
        for count, seconds in results.items():
            with (
                tempfile.TemporaryDirectory() as folder,
                closing(Manager(Path(folder), apps=[], log={"requests": False})) as manager,
            ):
                measure(engine, manager, count, seconds)
            engine_alone(engine, count, seconds)
    print_table(
        [f"Seconds, median of {ROUNDS}", *(f"Apps: {count}" for count in COUNTS)],
        [
            [step, *(f"{statistics.median(results[count][step]):.1f}" for count in COUNTS)]
            for step in results[COUNTS[0]]
        ],
    )


if __name__ == "__main__":
    main()
