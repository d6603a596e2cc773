"""`run.shared`: a setup that is executed and recorded once, and charged to many trials."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from pydantic_core import to_jsonable_python

from agentlab import threads, trial_context
from agentlab.captures import digest_captures
from agentlab.errors import get_error_status
from agentlab.fingerprint import compute_fingerprint
from agentlab.plain import compute_digest
from agentlab.replay.cursor import RecordingCursor, get_setup_case
from agentlab.results.data import Trial
from agentlab.run import Run
from agentlab.run.budget import Budget
from agentlab.run.execution import execute_variant
from agentlab.study.recordings import SETUP_ROLE
from agentlab.tools.wrappers import get_function_name, iter_wrapped_functions
from agentlab.trace import Share, Trace

ROLE = SETUP_ROLE
SetupFunction = Callable[..., Any]


@dataclass
class _Setup:
    key: str
    trace: Trace
    context: trial_context.TrialContext
    seconds: float = 0.0
    task: asyncio.Task[Any] | None = None  # None if a Dask worker executed the setup


@dataclass
class Setups:
    """The shared setups of one comparison.

    The keys here contain object ids, and only deduplicate calls within this process. The keys of
    stored rows are in `replay.cursor`.

    Args:
        create_run: Returns the run and the cursor of a setup, given its case id and budget.
    """

    create_run: Callable[[str, Budget], tuple[Run, RecordingCursor]]
    _setups: dict[str, _Setup] = field(default_factory=dict)
    _closure_digests: dict[SetupFunction, str] = field(default_factory=dict)
    _retained_args: list[object] = field(default_factory=list)  # so that no id in a key is reused

    async def get_result(
        self, run: Run, function: SetupFunction, args: tuple[object, ...], budget: Budget
    ) -> Any:
        """Return a copy of the result of `function(setup_run, *args)` for the trial `run`.

        The first trial to ask starts the setup, under `budget`.
        """
        context = trial_context.current_context.get()
        assert context
        key = self._digest_call(run, function, args)
        # A setup sees what the trial's earlier setups wrote, so those are part of its key.
        earlier = takewhile(lambda other: not other.key.startswith(key), self.get_used(run.trace))
        inherited = [other.context for other in earlier if other.task and other.task.done()]
        key += str([id(other) for other in inherited if other.changed_others])
        if key not in self._setups:
            setup_run, cursor = self._create_setup_run(run, function, args, budget)
            setup = _Setup(key, setup_run.trace, trial_context.TrialContext(True, inherited))
            execution = _execute_setup(setup, setup_run, cursor, function, args)
            setup.task = asyncio.create_task(execution, context=Context())
            # Retrieve the exception, which asyncio would log if no trial is left to await it.
            setup.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._setups[key] = setup
            self._retained_args.append(args)
        setup = self._setups[key]
        index = list(self._setups).index(key)
        if all(share.setup != index for share in run.trace.shares):
            run.trace.shares.append(Share(index))
            context.inherited.append(setup.context)
        assert setup.task
        with run.state.clock.paused():
            return copy.deepcopy(await asyncio.shield(setup.task))

    def _digest_call(self, run: Run, function: SetupFunction, args: tuple[object, ...]) -> str:
        if function not in self._closure_digests:  # Read once, since it may count its own calls.
            closures = [_get_closure(part) for part in iter_wrapped_functions(function)]
            self._closure_digests[function] = _digest_in_process(closures)
        arguments_digest = _digest_in_process([args, run.model, run.options.settings])
        return self._closure_digests[function] + arguments_digest

    def _create_setup_run(
        self, run: Run, function: SetupFunction, args: tuple[object, ...], budget: Budget
    ) -> tuple[Run, RecordingCursor]:
        settings = run.options.settings
        case = get_setup_case(get_function_name(function), args)
        setup_run, cursor = self.create_run(case, budget)
        captures = digest_captures((function, args), with_code=False)
        setup_run.state.identity = cursor.bind_setup(captures, run.model.name, settings)
        return setup_run.using(run.model, **settings), cursor

    def get_used(self, trace: Trace) -> list[_Setup]:
        """Return the setups that the shares of `trace` refer to, in order."""
        setups = list(self._setups.values()) if trace.shares else []
        return [setups[share.setup] for share in trace.shares]

    def add_remote(self, trace: Trace, seconds: float) -> int:
        """Add the `trace` and `seconds` of a worker's setup, unless known, and return its index."""
        key = compute_digest([trace.task_id, [(call.messages, call.input) for call in trace.calls]])
        self._setups.setdefault(key, _Setup(key, trace, trial_context.TrialContext(True), seconds))
        return list(self._setups).index(key)

    @property
    def tasks(self) -> list[asyncio.Task[Any]]:
        """The tasks of the setups that this process has started."""
        return [setup.task for setup in self._setups.values() if setup.task]

    def allocate_shares(self, trials: list[Trial]) -> list[Trace]:
        """Allocate each setup's cost and latency to `trials`, and return the setups' traces.

        Each variant is charged a whole setup, divided among its trials that used it.
        """
        groups: dict[tuple[str, int], list[tuple[Trial, Share]]] = defaultdict(list)
        for trial in trials:
            if trial.latency is None:  # A stopped trial is excluded from every mean.
                trial.trace.shares.clear()
            for share in trial.trace.shares:
                groups[trial.variant, share.setup].append((trial, share))
        setups = list(self._setups.values())
        for group in groups.values():
            for index, (trial, share) in enumerate(group):
                share.place = index
                share.among = len(group)
                seconds = setups[share.setup].seconds / len(group)
                trial.latency = round((trial.latency or 0.0) + seconds, 6)
        return [setup.trace for setup in setups]


async def _execute_setup(
    setup: _Setup,
    run: Run,
    cursor: RecordingCursor,
    function: SetupFunction,
    args: tuple[object, ...],
) -> Any:
    status = "ok"
    try:
        with trial_context.enter_context(setup.context):
            return await execute_variant(partial(_call_with_args, function), run, args)
    except Exception as error:
        status = get_error_status(error)
        raise
    finally:
        seconds = run.state.measure_latency()
        await run.state.close()
        if not run.state.is_stopped:
            fingerprint = compute_fingerprint(function)
            setup.seconds, _ = cursor.resolve_latency(seconds, fingerprint, status)


async def _call_with_args(function: SetupFunction, run: Run, args: tuple[object, ...]) -> Any:
    return await threads.call_function(function, run, *args)


def _get_closure(function: Any) -> object:
    if isinstance(function, partial):
        return [function.args, function.keywords]
    if not hasattr(function, "__code__"):
        return id(function)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    owner = id(getattr(function, "__self__", None))
    return [id(function.__code__), owner, cells, function.__defaults__, function.__kwdefaults__]


def _digest_in_process(value: object) -> str:
    """Return a digest of `value`: of its data by content, and of other objects by `id`."""
    return compute_digest(to_jsonable_python(value, fallback=id, bytes_mode="hex"))
