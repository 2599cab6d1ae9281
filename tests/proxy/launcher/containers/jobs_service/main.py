"""An ordinary FastAPI service, which knows nothing of prices."""

import hmac
import os

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

KEY = os.environ["SIGNING_KEY"]
print("signing with", KEY, flush=True)

app = FastAPI()
jobs = []


class Job(BaseModel):
    text: str


@app.post("/jobs/", operation_id="create_job", status_code=201)
def create_job(job: Job, upper: bool = False):
    if not job.text:
        raise HTTPException(400, "there is nothing to sign")
    text = job.text.upper() if upper else job.text
    jobs.append({"signature": hmac.new(KEY.encode(), text.encode(), "sha256").hexdigest()})
    return jobs[-1]


@app.get("/jobs/", operation_id="list_jobs")
def list_jobs():
    return jobs
