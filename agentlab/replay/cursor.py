"""The keys of stored results, and the cursor over one trial's rows in a recording."""

import inspect
import marshal
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from agentlab.errors import ReplayMiss
from agentlab.models.model import Model
from agentlab.plain import compute_digest, digest_value, to_data
from agentlab.replay.adoption import Orphans, OrphanTrial, get_sample_id
from agentlab.replay.clock import Clock
from agentlab.replay.interface import ReplayCursor, Request
from agentlab.replay.miss import explain_model_miss
from agentlab.replay.recording import Recording, Row, RowKey
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Message, Span

Mode = Literal["record", "replay", "fresh"]
_FORMAT_1_MAX_TOKENS = 4096  # the default budget, to which an explicit max_tokens was clamped


@dataclass
class RecordingCursor(ReplayCursor):
    """The `ReplayCursor` of one trial.

    Args:
        recording: The file of the trial's model and variant.
        mode: "record" reuses rows and adds missing ones, "replay" only reuses, "fresh" only adds.
        case: The case's id.
        repeat: The repeat index.
        identity: The seed of the trial's idempotency keys.
        case_digest: A digest of the case's input.
        captures: A digest of the variant's captured values.
        orphans: Rows of removed variants and cases, which the trial may adopt.
        digest_code: `captures.digest_captures`, which is in a higher layer.
    """

    recording: Recording
    mode: Mode
    case: str
    repeat: int
    identity: str | None = None
    case_digest: str = field(default="", kw_only=True)
    captures: str = field(default="", kw_only=True)
    orphans: Orphans | None = field(default=None, kw_only=True)
    digest_code: Callable[..., str] | None = field(default=None, kw_only=True)
    _occurrences: Counter[str] = field(default_factory=Counter)
    _used_rows: dict[RowKey, datetime] = field(default_factory=dict)
    _message_digests: dict[bytes, str] = field(default_factory=dict)
    _last_call: tuple[str, list[str]] | None = None
    _donor: OrphanTrial | None = None

    def create_request(self, span: Span, stored: bool, producer: object = None) -> Request:
        messages = list(map(self._digest_message, span.messages))
        # A call's name is only a label, so renaming a step keeps its key.
        kind = span.kind if stored else f"unstored {span.kind}"
        request = compute_digest([kind, span.model or span.name, span.input, messages])
        # A job never repeats finished work, whatever has changed since.
        producer = producer if stored and not self.stores_everything else None
        source = self._digest_source(producer)
        key = (self.case, self.repeat, request + source, self._occurrences[request])
        self._occurrences[request] += 1
        previous = self._last_call
        if messages:
            self._last_call = (request, messages)
        return Request(key, messages, previous, stored, request, source, span, producer)

    def _digest_source(self, producer: object, with_mutable: bool = True) -> str:
        if isinstance(producer, Model):
            return "local" if producer.weights else _digest_server(producer.origin)
        if producer is None or self.digest_code is None:
            return ""
        function, args = producer if isinstance(producer, tuple) else (producer, ())
        code = self.digest_code((function, *filter(callable, args)), with_mutable=with_mutable)
        if not (args and with_mutable):
            return code
        return compute_digest([code, digest_value([arg for arg in args if not callable(arg)])], 8)

    def bind_setup(self, captures: str, model_name: str, settings: Mapping[str, object]) -> str:
        """Key the rows of a shared setup by `captures`, the digest of its captured values.

        Return the new `identity`, which also depends on `model_name` and `settings`.
        """
        if self.case not in self.recording.format_1_cases:  # Format 1 keys have no captures.
            self.case = f"{self.case}-{captures}"
        self.captures = captures
        self.identity = f"{self.identity}{compute_digest([captures, model_name, settings])}"
        return self.identity

    def _digest_message(self, message: Message) -> str:
        """Cache digests by marshalled content, since a loop resends its messages."""
        try:
            content = marshal.dumps(message, 2)
        except ValueError:  # not plain data
            return compute_digest(message, 8)
        if content not in self._message_digests:
            self._message_digests[content] = compute_digest(message, 8)
        return self._message_digests[content]

    def find_result(self, request: Request) -> Row | None:
        if self.mode == "fresh":
            return None
        row = self._find_own_row(request)
        if row:
            self.recording.used.add(row.key)
        # A row of another input has this id only because the cases were renumbered or edited.
        if request.stored and (row is None or row.case_digest not in ("", self.case_digest)):
            row = self._adopt_row(request) or row
        if row is None or not self._is_reusable(row, request):
            return None
        self._used_rows[row.key] = row.at
        return row

    def _find_own_row(self, request: Request) -> Row | None:
        rows = self.recording.rows
        row = rows.get(request.key)
        if row or not rows or not request.source:
            return row
        prefix = request.key[:2]
        return self._match_row(request, request.content, lambda key: rows.get((*prefix, *key)))

    def _match_row(
        self, request: Request, content: str, get_row: Callable[[tuple[str, int]], Row | None]
    ) -> Row | None:
        """Return the best row for `content` that `get_row` gives for the end of a key."""
        occurrence = request.key[3]
        # A format 1 row has no source, and matches any.
        row = get_row((content + request.source, occurrence)) or get_row((content, occurrence))
        if row or not request.source:
            return row
        span = request.span
        if span.kind != "model":
            source = self._digest_source(request.producer, with_mutable=False)
            return get_row((content + source, occurrence))
        if span.input.get("max_tokens", 0) > _FORMAT_1_MAX_TOKENS:
            settings = span.input | {"max_tokens": _FORMAT_1_MAX_TOKENS}
            row = get_row(
                (compute_digest(["model", span.model, settings, request.messages]), occurrence)
            )
            if row and not (row.is_reply and row.output.get("finish_reason") == "length"):
                return row
        if self.mode != "replay":
            return None
        # A replay calls no server, so it accepts another one if there is no ambiguity.
        servers = self.recording.servers or (self.orphans.servers if self.orphans else set())
        if request.source in servers:
            return None
        rows = [row for server in servers if (row := get_row((content + server, occurrence)))]
        return rows[0] if len(rows) == 1 else None

    def _adopt_row(self, request: Request) -> Row | None:
        """Copy a matching row whose variant or case is gone into this trial."""
        if self.orphans is None:
            return None
        trials = self.orphans.get_trials(
            self.recording.path, self.case, self.case_digest, self.repeat
        )
        if not trials:
            return None
        contents = _get_equivalent_contents(request)
        for trial in sorted(trials, key=lambda trial: trial is not self._donor):
            for content in contents:
                row = self._match_row(request, content, trial.rows.get)
                if row is None or get_sample_id(row) in self.orphans.claimed:
                    continue
                if row.case != self.case and _reads_run(request):
                    continue  # `run.world` can differ between cases that have the same input
                if not self._is_reusable(row, request, trial):
                    continue
                self.orphans.claim_row(trial, row)
                self._donor = trial
                changes: dict[str, object] = {"case": self.case, "case_digest": self.case_digest}
                # An adopted row is sampled again when its owner returns, unless it cannot differ.
                changes["adopted"] = not _is_deterministic(request)
                changes["request"] = request.content
                changes["source"] = row.source or request.source
                row = row.model_copy(update=changes)
                if self.mode == "replay":
                    self.recording.rows[row.key] = row
                else:
                    self.recording.add(row)
                return row
        return None

    def _is_reusable(self, row: Row, request: Request, donor: OrphanTrial | None = None) -> bool:
        if not request.stored:
            return self.mode == "replay" and row.status != "ok"
        # A cancelled call is made again only if nothing cancels it by the same time.
        if self.mode == "replay" or row.status in ("ok", "cancelled"):
            return True
        if row.status not in INFRASTRUCTURE:
            # Without a source, nothing shows whether the cause has been fixed.
            return bool(row.source) and row.options == _digest_options(request.producer)
        # A billed failure is reused if the trial recovered from it with a retry.
        key = (row.key[2], row.occurrence + 1)
        retry = donor.rows.get(key) if donor else self.recording.rows.get((*row.key[:2], *key))
        return bool(row.usage and retry and self._is_reusable(retry, request, donor))

    async def prepare_execution(self, request: Request, span: Span, clock: Clock) -> None:
        if request.stored:
            if self.mode == "replay":
                raise self._create_miss_error(request)
            self.recording.open()

    def mark_started(self, request: Request, span: Span) -> None:
        """Do nothing: a recording holds only finished work."""

    async def synchronize_result(self, request: Request, span: Span, clock: Clock) -> None:
        """Do nothing: only this process runs the trial."""

    def save_result(self, request: Request, span: Span) -> None:
        if self.mode == "replay":
            return
        if span.status in INFRASTRUCTURE:
            existing = self._find_own_row(request)
            if existing and existing.is_reply:  # an infrastructure failure replaces no reply
                self.recording.preserved_trials.add((self.case, self.repeat))
                return
        is_function = request.source and span.kind != "model"
        if is_function and self._digest_source(request.producer) != request.source:
            # The call mutated what it captures, so only immutable values can identify it.
            source = self._digest_source(request.producer, with_mutable=False)
            request = replace(request, source=source)
        if not request.stored:
            self._save_interruption(request, span)
            return
        row = self._create_row(request, span)
        self.recording.add(row)
        self._used_rows[row.key] = row.at

    def _save_interruption(self, request: Request, span: Span) -> None:
        """Store whether unstored work was interrupted, if that differs from the recording."""
        if span.status not in ("tool_timeout", "cancelled"):
            span = replace(span, status="ok", error=None)  # supersedes a stored timeout
        row = None if self.mode == "fresh" else self.recording.rows.get(request.key)
        stored_outcome = (row.status, row.error) if row else ("ok", None)
        if (span.status, span.error) != stored_outcome:
            row = self._create_row(request, replace(span, output=None))
            self.recording.add(row)
        if row and row.status != "ok":
            self._used_rows[row.key] = row.at

    def _create_row(self, request: Request, span: Span) -> Row:
        # Only the messages that the previous call did not have are listed.
        extends, prefix = request.previous or (None, [])
        if request.messages[: len(prefix)] != prefix or len(request.messages) == len(prefix):
            extends = None
            prefix = []
        return Row.from_span(
            span,
            case=self.case,
            repeat=self.repeat,
            request=request.content,
            occurrence=request.key[3],
            extends=extends,
            messages=request.messages[len(prefix) :],
            source=request.source,
            options=_digest_options(request.producer) if span.error and request.source else "",
            case_digest=self.case_digest,
        )

    def resolve_latency(
        self, measured: float, code: str, outcome: object, loop_delay: float | None = None
    ) -> tuple[float, float | None]:
        used_keys = sorted(self._used_rows)
        key = (self.case, self.repeat, compute_digest([used_keys, outcome]), 0)
        version = compute_digest([code, [self._used_rows[k].timestamp() for k in used_keys]])
        row = None if self.mode == "fresh" else self.recording.rows.get(key)
        self.recording.used.add(key)
        if row and row.output in (version, version + self.captures):  # format 1 has no captures
            return row.seconds, row.loop_delay
        if self.mode != "replay":
            self.recording.add(
                Row(
                    case=self.case,
                    repeat=self.repeat,
                    kind="trial",
                    request=key[2],
                    at=datetime.now(UTC),
                    ended=max([measured, *(self.recording.rows[k].ended for k in used_keys)]),
                    seconds=measured,
                    output=version + self.captures,
                    case_digest=self.case_digest,
                    loop_delay=loop_delay,
                )
            )
        return measured, loop_delay

    def _create_miss_error(self, request: Request) -> ReplayMiss:
        variant = self.recording.header.get("variant")
        return ReplayMiss(
            f"No recorded reply for variant {variant!r}, case {self.case!r}, repeat {self.repeat}: "
            f'{self._explain_miss(request)}. To record it, run again with mode="record" '
            "(`agentlab run --mode record`) and AGENTLAB_MODE unset; only the missing calls are "
            f"paid for. Looked in {self.recording.path}."
        )

    def _explain_miss(self, request: Request) -> str:
        if request.span.kind != "model":
            name = request.span.name
            return f"the step {name!r} was not recorded with this code and these values"
        if self._find_own_row(request):
            return "this call was cancelled when it was recorded, and now runs for longer"
        return explain_model_miss(request, self.recording, self._used_rows)


def get_setup_case(function_name: str, args: tuple[object, ...]) -> str:
    """Return the case id under which `run.shared` stores a call of `function_name` with `args`."""
    return f"{function_name}-{compute_digest(to_data(args), 8)}"


@lru_cache(maxsize=256)
def _digest_server(url: str) -> str:
    """Return a digest of `url` without its credentials and query, which can hold an API key."""
    parts = urlsplit(url)
    return compute_digest([parts.netloc.rpartition("@")[2].lower(), parts.path.rstrip("/")], 8)


def _digest_options(producer: object) -> str:
    """Return a digest of the options that are in no request, but can decide whether it fails."""
    if isinstance(producer, Model):
        return compute_digest(producer.explicit_options, 8)
    return compute_digest(getattr(getattr(producer, "options", None), "timeout", None), 8)


def _get_equivalent_contents(request: Request) -> list[str]:
    """Return the digests of `request` with and without the host in the model name."""
    model = request.producer
    if not isinstance(model, Model):
        return [request.content]
    names = {model.name, f"{model.name} at {model.host}"} - {request.span.model}
    aliases = [
        compute_digest(["model", n, request.span.input, request.messages]) for n in sorted(names)
    ]
    return [request.content, *aliases]


def _is_deterministic(request: Request) -> bool:
    """Return whether `request` is greedy decoding on an embedded model."""
    is_embedded = isinstance(request.producer, Model) and request.producer.weights is not None
    return is_embedded and request.span.input.get("temperature") == 0


def _reads_run(request: Request) -> bool:
    function = getattr(request.producer, "function", None)
    return function is not None and "run" in inspect.signature(function).parameters
