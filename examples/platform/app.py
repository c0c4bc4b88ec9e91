"""A small multi-tenant service around fedctl.Engine. README.md shows how to run it."""

import contextlib
import json
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import structlog
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from store import StartFrom, Store

import fedctl

HOME = Path(os.environ["PLATFORM_HOME"])
TOKENS: dict[str, str] = json.loads((HOME / "tokens.json").read_bytes())  # by tenant
LIMITS = fedctl.Limits(max_clients=1000, max_workers=8, max_model_bytes=100 << 20, max_seconds=3600)

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("info"))
store = Store(HOME / "platform.db")
engine = fedctl.Engine(HOME / "runs", plugins=[store], limits=LIMITS)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine:  # on shutdown, running jobs are checkpointed and cancelled
        yield


app = FastAPI(title="fedctl platform", lifespan=lifespan)


@app.exception_handler(fedctl.SpecError)
def refuse(request: Request, error: fedctl.SpecError) -> JSONResponse:
    return JSONResponse({"errors": [problem._asdict() for problem in error.errors]}, 422)


def authenticate(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    for tenant, token in TOKENS.items():
        if secrets.compare_digest(token.encode(), credentials.credentials.encode()):
            return tenant
    raise HTTPException(401, "unknown token")


Tenant = Annotated[str, Depends(authenticate)]


def own_job(id: str, tenant: Tenant) -> fedctl.Job:
    if id in store.jobs_of(tenant):
        with contextlib.suppress(KeyError):  # its run directory was deleted
            return engine.job(id)
    raise HTTPException(404, "no such job")


OwnJob = Annotated[fedctl.Job, Depends(own_job)]


def plugins_for(start_from: str | None) -> list[StartFrom]:
    return [] if start_from is None else [StartFrom(store, start_from)]


@app.post("/jobs", status_code=202)
def submit(spec: dict[str, Any], tenant: Tenant, start_from: str | None = None) -> dict[str, str]:
    if start_from is not None and store.weights(own_job(start_from, tenant).id) is None:
        raise HTTPException(409, "that job has saved no model")
    (base := HOME / "tenants" / tenant).mkdir(parents=True, exist_ok=True)
    job = engine.submit(spec, base=base, plugins=plugins_for(start_from))
    store.add_job(job.id, tenant, start_from)
    return describe(job)


@app.get("/jobs")
def list_jobs(tenant: Tenant) -> list[dict[str, str]]:
    own = store.jobs_of(tenant)
    return [describe(job) for job in engine.jobs() if job.id in own]


@app.get("/jobs/{id}")
def describe(job: OwnJob) -> dict[str, str]:
    return {"id": job.id, "status": job.status}


@app.get("/jobs/{id}/events")
async def events(job: OwnJob, offset: Annotated[int, Query(ge=0)] = 0) -> StreamingResponse:
    lines = (json.dumps(asdict(event)) + "\n" async for event in job.events(offset))
    return StreamingResponse(lines, media_type="application/x-ndjson")


@app.post("/jobs/{id}/cancel", status_code=202)
def cancel(job: OwnJob) -> dict[str, str]:
    job.cancel()
    return describe(job)


@app.post("/jobs/{id}/resume", status_code=202)
def resume(job: OwnJob, tenant: Tenant) -> dict[str, str]:
    return describe(engine.resume(job, plugins=plugins_for(store.jobs_of(tenant)[job.id])))


@app.get("/jobs/{id}/model")
def model(job: OwnJob) -> Response:
    if (weights := store.weights(job.id)) is None:
        raise HTTPException(404, "the job has saved no model")
    return Response(weights, media_type="application/octet-stream")
