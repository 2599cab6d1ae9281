import asyncio
import threading

import pytest

from tollhouse.proxy.fees.database import Database, write_state

FOR_EVER = 3600


@pytest.fixture
async def database(tmp_path):
    opened = Database(tmp_path / "fees.db")
    yield opened
    await opened.close()


def noting(connection):
    write_state(connection, "noted", 1)
    return "written"


async def test_a_patient_write_goes_with_the_next_work(database):
    patient = database.write(noting, FOR_EVER)
    await asyncio.sleep(0.05)
    assert not patient.done()

    await database.read(lambda connection: None)

    assert await patient == "written"


async def test_a_patient_write_does_not_wait_to_be_the_third_in_line(database):
    """Or a fee would wait for one more sync than the bound on a crash's loss allows for."""
    begun, released = threading.Event(), threading.Event()
    first = database.write(lambda connection: (begun.set(), released.wait()))
    await asyncio.to_thread(begun.wait)
    second = database.write(lambda connection: None)
    await asyncio.sleep(0)

    patient = database.write(noting, FOR_EVER)
    released.set()

    assert (await asyncio.gather(first, second, patient))[2] == "written"
