"""A run with a journal. Resuming calls the variant again and replays its stored results."""

import asyncio
import copy
import math
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from agentlab import trial_context
from agentlab.display import render_object
from agentlab.errors import TrialError
from agentlab.jobs.journal import Journal
from agentlab.models.model import Model
from agentlab.run import Question, Run, Study
from agentlab.run.budget import Budget, Spending
from agentlab.run.execution import Variant, execute_variant
from agentlab.run.run import attach_run
from agentlab.tools.resuming import current_store
from agentlab.trace import Trace

_POLL_SECONDS = 0.02  # Polling also lets a kernel handle an interrupt.
_open_jobs: dict[Path, "Job"] = {}


async def start(
    variant: Variant,
    input: Any,
    *,
    model: Model,
    journal: str | Path,
    budget: Budget | None = None,
    world: Any = None,
) -> "Job":
    """Run `variant` until it ends or asks a question, and return the `Job`.

    Args:
        variant: The function to call with a run and `input`.
        input: The variant's input.
        model: The run's model.
        journal: The file for the job's results. If it exists, the job resumes from it.
        budget: The run's limits.
        world: The value of `run.world`.
    """
    path = Path(journal).expanduser().resolve()
    while open_job := _open_jobs.get(path):  # the cell is being run again
        await open_job.close()
    job = _open_jobs[path] = Job(variant, input, model, path, budget, world)
    return await job._wait_until_idle()


class Job:
    """A resumable run, created by `start`.

    Attributes:
        input: The variant's input.
        output: The variant's return value, once `status` is "ok".
        error: The error message, if the job failed.
        watchers: Callbacks that are called when `status` or `question` changes.
    """

    def __init__(
        self,
        variant: Variant,
        job_input: Any,
        model: Model,
        path: Path,
        budget: Budget | None,
        world: Any,
    ) -> None:
        self.input = job_input
        self.output: Any = None
        self.error: str | None = None
        self.watchers: list[Callable[[], None]] = []
        self._is_answering = False
        self._final_status: str | None = None
        self._questions: list[tuple[Question, asyncio.Future[Any]]] = []
        self._path = path
        self._journal = Journal(path, job_input)
        ended = asyncio.get_running_loop().create_future()
        self._study = Study(Spending(math.inf, 2**63), ended)
        self._run = Run(model, budget, human=self._ask_question, world=world)
        attach_run(self._run, self._journal, self._study)
        self._task = asyncio.create_task(self._execute_job(variant, job_input))
        ended.add_done_callback(lambda _: self._final_status or self._task.cancel())
        self._task.add_done_callback(self._release_journal)

    @property
    def status(self) -> str:
        """One of "running", "waiting" (for an answer), "closed", "ok" or a failure status."""
        return self._final_status or ("waiting" if self.question else "running")

    @property
    def question(self) -> Question | None:
        """The question that awaits an answer, if any."""
        return None if self._is_answering else self._get_open_question()

    def _get_open_question(self) -> Question | None:
        return next((question for question, reply in self._questions if not reply.done()), None)

    @property
    def trace(self) -> Trace:
        """The run's spans so far."""
        return self._run.trace

    def answer(self, value: Any) -> Coroutine[Any, Any, "Job"]:
        """Answer the open question with `value`, and run until the next question or the end.

        After `run.reply_to_user`, `value` is the user's next message. None ends the conversation.
        """
        return self._answer_question(self.question, value)

    async def _answer_question(self, question: Question | None, value: Any) -> "Job":
        if question is None:
            raise ValueError(f"The job has no open question. Its status is {self.status!r}.")
        if question is not self.question:
            raise ValueError(f"The job has no open question {question.text!r} any more.")
        question.check(value)
        next(reply for asked, reply in self._questions if asked is question).set_result(value)
        self._is_answering = True
        try:
            return await self._wait_until_idle()
        finally:
            self._is_answering = False
            self._notify_watchers()

    async def close(self) -> None:
        """Wait for the writes in progress, then release the journal. `start` resumes from it."""
        self._journal.is_closing = True
        try:
            while not self._task.done() and self._is_writing():
                await asyncio.wait([self._task], timeout=_POLL_SECONDS)
        finally:
            await self._cancel_task()

    async def _cancel_task(self) -> None:
        self._study.end()
        await asyncio.wait([self._task])

    def _is_writing(self) -> bool:
        running = [span for span in self.trace.spans if span.status == "running" and span.live]
        writes = [span for span in running if span.kind == "tool" and not span.repeatable]
        if any(span.at for span in writes):
            return True
        # A tool that takes `run` has no `at`. It cannot end while it waits for a step.
        is_blocked = self._journal.has_blocked_step or self._get_open_question() is not None
        return bool(writes) and not is_blocked

    async def _ask_question(self, question: Question) -> Any:
        reply = asyncio.get_running_loop().create_future()
        self._questions.append((question, reply))
        self._notify_watchers()
        return await reply

    async def _execute_job(self, variant: Variant, job_input: Any) -> None:
        current_store.set(self._journal.composite_calls)
        async with self._run.model:
            try:
                with trial_context.enter_context(trial_context.TrialContext(isolated=False)):
                    output = await execute_variant(variant, self._run, copy.deepcopy(job_input))
                status = "ok"
            except TrialError as error:
                output = None
                status = error.status
                self.error = str(error)
            except asyncio.CancelledError:
                self._study.end()  # Interrupted calls then stay open in the journal.
                raise
            finally:
                await self._run.state.close()
            if status == "ok":
                await self._run.state.run_deferred_calls()
            await self._study.release_models()
            if not self._run.state.is_stopped:
                self._journal.finish(self._run.state.clock.get_elapsed(), completed=status == "ok")
                self.output = output
                self._final_status = status

    def _release_journal(self, task: asyncio.Task[None]) -> None:
        self._journal.close()
        if _open_jobs.get(self._path) is self:
            del _open_jobs[self._path]
        if failure := self._get_exception():
            self._final_status = "error"
            self.error = f"{type(failure).__name__}: {failure}"
        self._final_status = self._final_status or "closed"
        self._notify_watchers()

    def _get_exception(self) -> BaseException | None:
        ended = self._study.ended
        crash = None if self._task.cancelled() else self._task.exception()
        if ended.done():
            return ended.result() or crash
        return crash

    async def _wait_until_idle(self) -> "Job":
        """Wait until the job ends, or has an open question and no running effect."""
        self._notify_watchers()
        try:
            while True:
                await asyncio.wait([self._task], timeout=_POLL_SECONDS)
                if self._task.done() or (self._get_open_question() and not self._is_working()):
                    break
        except asyncio.CancelledError:
            await self._cancel_task()
            raise
        if self._task.done():
            await asyncio.sleep(0)  # `_release_journal` runs first
            if failure := self._get_exception():
                raise failure
        return self

    def _is_working(self) -> bool:
        # Only effects have `at`. A replayed effect may be waiting for the answer.
        live = (span for span in self.trace.spans if span.live and span.at)
        return any(span.status == "running" and span.kind != "human" for span in live)

    def _notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()

    def __repr__(self) -> str:
        detail = self.question or self.error or self.output
        return f"Job({self.status})" if detail is None else f"Job({self.status}: {detail})"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return dict(render_object("job", self))

    def _ipython_display_(self) -> None:
        render_object("job_widget", self)
