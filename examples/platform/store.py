"""The platform's database of owners and models, and the two plugins that put it behind fedctl's hooks."""

import contextlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch

import fedctl


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._query("create table if not exists jobs (id text primary key, tenant text, start_from text)")
        self._query("create table if not exists models (job text, name text, weights blob, primary key (job, name))")

    def _query(self, sql: str, *values: object) -> list[tuple]:
        with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
            return connection.execute(sql, values).fetchall()

    def add_job(self, job: str, tenant: str, start_from: str | None) -> None:
        self._query("insert or replace into jobs values (?, ?, ?)", job, tenant, start_from)

    def jobs_of(self, tenant: str) -> dict[str, str | None]:
        """Each of a tenant's jobs, with the job whose model it started from."""
        return dict(self._query("select id, start_from from jobs where tenant = ?", tenant))

    def weights(self, job: str, name: str = "") -> bytes | None:
        rows = self._query("select weights from models where job = ? and name = ?", job, name)
        return rows[0][0] if rows else None

    @fedctl.hookimpl
    def save_model(self, model: fedctl.FLModel, name: str | None) -> bool:
        if model.params:
            weights = safetensors.torch.save({key: tensor.cpu().clone() for key, tensor in model.params.items()})
            self._query("insert or replace into models values (?, ?, ?)", fedctl.current_job().id, name or "", weights)
        return True  # stored, so the run directory needs no model.safetensors


@dataclass(eq=False)
class StartFrom:
    """Starts a job from an earlier job's model."""

    store: Store
    job: str

    @fedctl.hookimpl
    def load_model(self, name: str | None) -> fedctl.FLModel | None:
        weights = self.store.weights(self.job, name or "")
        return None if weights is None else fedctl.FLModel(params=safetensors.torch.load(weights))
