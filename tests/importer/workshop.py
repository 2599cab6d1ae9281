"""An ordinary FastAPI service, which knows nothing of Tollhouse."""

from enum import StrEnum
from typing import Annotated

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
