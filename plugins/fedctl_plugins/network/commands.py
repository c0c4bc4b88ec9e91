"""``fedctl provision`` and ``fedctl client``. Every start of the CLI loads this, so it imports nothing heavy."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedctl import SpecError, parse_settings
from fedctl_plugins.network.extra import require_extra

Job = Annotated[Path, typer.Argument(help="The job file.", metavar="JOB")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Change the job, as in data.path=/data/ours.")
]


def provision(
    job: Job,
    output: Annotated[Path | None, typer.Option(help="The folder of kits; by default, kits beside the job.")] = None,
    site: Annotated[str | None, typer.Option(help="Issue only this site's kit, revoking any earlier one.")] = None,
    revoke: Annotated[str | None, typer.Option(metavar="SITE", help="Revoke this site's kit.")] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long a site's kit is valid.")] = 365,
    settings: Changes = None,
) -> None:
    """Write the keys and certificates with which a job's server and sites know each other."""
    require_extra()
    from fedctl_plugins.network.authority import Authority
    from fedctl_plugins.network.copies import client_names

    if site is not None and revoke is not None:
        raise SpecError("give --site or --revoke, not both")
    output = output or job.parent / "kits"
    try:
        if revoke is not None:
            typer.echo(f"revoked {revoke} in {Authority.load(output).revoke(revoke)}")
            return
        names = client_names(job, parse_settings(settings or []))
        if site is None:
            Authority.create(output, names, days)
            typer.echo(f"wrote {len(names) + 1} kits to {output}: the server's, and one for each site")
        elif site in names:
            typer.echo(f"wrote {Authority.load(output).issue(site, days)}")
        else:
            raise SpecError(f"the job has no client {site!r}; add it to clients.names first")
    except OSError as error:
        raise SpecError(f"cannot write the kits to {output}: {error}") from None


def client(
    job: Job,
    kit: Annotated[Path, typer.Option(help="This site's kit, such as kits/site-1.")],
    settings: Changes = None,
    state: Annotated[Path | None, typer.Option(help="Where to keep client.state; by default, in the kit.")] = None,
    device: Annotated[str, typer.Option(help="Where to train, such as cuda.")] = "cpu",
    patience: Annotated[float, typer.Option(min=0, help="Give up after this many seconds without a server.")] = 3600,
) -> None:
    """Join a job as one of its sites, and train until it ends."""
    require_extra()
    # Processes that a trainer forks never use the connection, and gRPC's fork handlers would stall it.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from fedctl_plugins.network.process import run_site

    run_site(job, kit, parse_settings(settings or []), state, device, patience)
