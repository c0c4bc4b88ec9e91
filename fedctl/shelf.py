"""The models that a workflow has saved."""

from fedctl.errors import JobError
from fedctl.model import FLModel, ParamsType
from fedctl.params import Params
from fedctl.spec import MAX_NAME_BYTES
from fedctl.store import Allocator


class Shelf:
    """``saved`` is by name, with None for the job's own model. ``reference`` is a model in the job's layout."""

    def __init__(self, initial: Params, allocator: Allocator) -> None:
        self.reference, self._allocator = initial, allocator
        self.saved: dict[str | None, FLModel] = {}
        self.for_disk: set[str | None] = set()
        self.best: FLModel | None = None
        self.saves = 0

    def adopt(self, model: FLModel, what: str) -> FLModel:
        """The engine's own copy of a model, in the executor's memory, with the job's roles if its tensors fit them."""
        if not isinstance(model, FLModel):
            raise TypeError(f"{what} must be an FLModel, not a {type(model).__name__}")
        params = model.params
        if params is not None:
            params = params if model.params_type == ParamsType.DIFF else params.as_model()
            params = (self.reference.like(params) if self.reference.fits(params) else params).placed(self._allocator)
        return model.with_params(params)

    def publish(self, model: FLModel, name: str | None) -> None:
        if name is not None and not (isinstance(name, str) and 0 < len(name.encode()) <= MAX_NAME_BYTES):
            raise ValueError(f"a model's name is a string of 1 to {MAX_NAME_BYTES} bytes, but got {name!r}")
        if isinstance(model, FLModel) and model.params is None and model.params_type is not None:
            raise JobError("the workflow saved a model whose params it had set to None, as a reply without any has")
        published = self.adopt(model, "the saved model")
        if published.params is None:  # only metrics were saved
            published.params = self.saved[name].params if name in self.saved else None
        elif published.params_type == ParamsType.DIFF:
            raise JobError("the workflow saved a DIFF, which is not a model")
        elif key := published.params.non_finite_key():
            raise JobError(f"the workflow saved a model whose key {key!r} holds NaN or infinity")
        self.restore(published, name)
        self.saves += 1

    def restore(self, model: FLModel, name: str | None) -> None:
        self.saved[name] = model
        self.for_disk.discard(name)
        if name is None and model.params is not None and model.params.layout is self.reference.layout:
            self.reference = model.params  # lets the initial model go

    def files(self) -> dict[str | None, Params]:
        return {name: params for name in self.for_disk if (params := self.saved[name].params)}
