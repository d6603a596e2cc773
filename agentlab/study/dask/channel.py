"""Messages between a comparison and its workers, through the scheduler's queues."""

import asyncio
import inspect
import io
import linecache
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
from distributed import Queue

from agentlab.errors import ModelUnavailable
from agentlab.models.model import Model


@dataclass
class MessageChannel:
    """Named message queues on the scheduler of the Dask `client`."""

    client: Any
    _queues: dict[str, Any] = field(default_factory=dict)

    async def call_client(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call `function(*args, **options)` on the client's loop, where it is awaitable."""

        async def call_on_client_loop() -> Any:
            result = function(*args, **options)
            return await result if inspect.isawaitable(result) else result

        if self.client.status in ("closing", "closed"):
            raise ConnectionError("Its client is closed.")
        loop = self.client.loop.asyncio_loop
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(call_on_client_loop(), loop)
            )
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionError(f"Dask cancelled the work. {error}") from None

    async def _get_queue(self, name: str) -> Any:
        if name not in self._queues:
            self._queues[name] = asyncio.ensure_future(self.call_client(Queue, name, self.client))
        return await asyncio.shield(self._queues[name])

    async def send(self, name: str, message: bytes) -> None:
        """Put `message` on the queue `name`."""
        await self.call_client((await self._get_queue(name)).put, message)

    async def iter_messages(self, name: str) -> AsyncIterator[bytes]:
        """Yield the messages of the queue `name`, until an empty one."""
        queue = await self._get_queue(name)
        while message := await self.call_client(queue.get):
            yield message

    async def close(self) -> None:
        """End the iteration of every queue, and release it."""
        for name in list(self._queues):
            await self.send(name, b"")
            await self.call_client((await self._get_queue(name)).close)


class Serializer:
    """Pickles values with a proxy for each model, so that no API key leaves this process."""

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.cell_sources: dict[str, Any] = {}  # linecache entries of notebook cells

    def serialize(self, value: object) -> bytes:
        """Return `value` pickled, and register its models and notebook cells."""
        serializer = self
        file = io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, obj: object) -> Any:
                if isinstance(obj, Model) and not isinstance(obj, _ModelProxy):
                    return _create_proxy, (
                        vars(obj.copy_without_secrets()),
                        serializer._register_model(obj),
                    )
                if isinstance(obj, FunctionType):
                    serializer._register_source(obj.__code__.co_filename)
                return super().reducer_override(obj)

        Pickler(file).dump(value)
        return file.getvalue()

    def _register_model(self, model: Model) -> int:
        if model not in self.models:
            self.models.append(model)
        return self.models.index(model)

    def _register_source(self, name: str) -> None:
        entry: Any = linecache.cache.get(name, ())
        if len(entry) == 4 and entry[1] is None:
            self.cell_sources[name] = entry

    def resolve_model(self, model: Model) -> Model:
        """Return this process's model for `model`, which a worker sent."""
        if isinstance(model, _ModelProxy):
            return self.models[model.model_index]
        # Equivalent models that trials create share one connection pool and rate limit.
        equivalent = next(filter(model.is_interchangeable, self.models), model)
        return self.models[self._register_model(equivalent)]


class _ModelProxy(Model):
    model_index: int

    async def get_endpoint(self) -> NoReturn:
        raise ModelUnavailable("On a worker, a model is called through the trial's own `run`.")


def _create_proxy(attributes: dict[str, Any], model_index: int) -> Model:
    model = object.__new__(_ModelProxy)
    vars(model).update(attributes, model_index=model_index)
    return model
