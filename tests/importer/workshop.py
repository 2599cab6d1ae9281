"""An ordinary FastAPI service, which knows nothing of Tollhouse."""

import contextlib
import socket
import threading
from enum import StrEnum
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Form, HTTPException, Query, UploadFile
from pydantic import BaseModel, ConfigDict

app = FastAPI()


class Speed(StrEnum):
    slow = "slow"
    fast = "fast"


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str
    speed: Speed = Speed.slow
    steps: list["Job"] = []


@app.get("/jobs")
def list_jobs(tags: Annotated[list[str] | None, Query()] = None):
    return {"tags": tags}


@app.post("/jobs", status_code=201)
def create_job(job: Job, dry: bool = False):
    """Starts a job."""
    return {"text": job.text, "steps": len(job.steps), "dry": dry}


@app.put("/jobs/{id}")
def replace_job(id: int, job: Job | None = None):
    return {"id": id, "text": job and job.text}


@app.delete("/jobs/{id}")
def cancel_job(id: int):
    if id != 7:
        raise HTTPException(404)
    return {"cancelled": id}


@app.post("/sum")
def add_up(numbers: list[int]):
    return sum(numbers)


@app.post("/greeting")
def greet(name: Annotated[str, Form()]):
    return f"Hello, {name}"


@app.post("/transcripts")
async def transcribe(
    audio: UploadFile, language: Annotated[str, Form()], more: list[UploadFile] | None = None
):
    return [language, *[[f.filename, (await f.read()).hex()] for f in (audio, *(more or ()))]]


@app.get("/files/{name:path}")
def read_file(name: str):
    return name


@contextlib.contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
