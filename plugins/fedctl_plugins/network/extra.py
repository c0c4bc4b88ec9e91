"""The libraries that only this plugin needs."""

from importlib.util import find_spec

from fedctl import missing_extra


def require_extra() -> None:
    if not (find_spec("grpc") and find_spec("cryptography")):
        raise missing_extra("network")
