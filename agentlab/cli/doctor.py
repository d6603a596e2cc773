"""Endpoint diagnostics: which features work, and which are silently ignored."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from agentlab.errors import ModelUnavailable, TrialError
from agentlab.models import structured_output
from agentlab.models.messages import Reply, get_message_text
from agentlab.models.model import Model
from agentlab.models.output_schema import build_response_format, get_output_schema
from agentlab.run import Run

_HELLO_PROMPT = "Say hello."
_TOOL = {
    "name": "look_up_parcel",
    "description": "Find out where a parcel is now, by the tracking number on its label.",
    "parameters": {
        "type": "object",
        "properties": {"number": {"type": "string"}},
        "required": ["number"],
    },
}
_FILLER_LINE = "The river runs past the old mill, and the road goes on to the town.\n"
_PASSWORD = "marzipan"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check: its severity `state` and its description `text`."""

    state: Literal["ok", "note", "FAULT"]  # a fault would silently invalidate results
    text: str


async def check_endpoint(model: Model) -> AsyncIterator[tuple[str, Finding]]:
    """Probe the endpoint of `model`, and yield each check's name and finding."""
    async with model:
        run = Run(model)
        try:
            reply = await _send_prompt(run, _HELLO_PROMPT)
        except TrialError as error:
            yield "Replies", Finding("FAULT", str(error))
            return
        yield "Replies", Finding("ok", f"answered in {reply.span.seconds:.2f} s")
        yield "Usage", _check_usage(reply)
        for name, check in _CHECKS.items():
            try:
                yield name, await check(run)
            except (TrialError, ModelUnavailable) as error:
                yield name, Finding("note", f"failed: {error}")


async def _send_prompt(run: Run, text: str, **fields: Any) -> Reply:
    # A reasoning model needs a high limit. A local model gets a low one, to bound latency.
    max_tokens = run.model.settings.get("max_tokens", 64 if run.model.weights else 1024)
    return await run.chat(
        [{"role": "user", "content": text}], **{"max_tokens": max_tokens} | fields
    )


def _get_adaptation_finding(reply: Reply) -> Finding | None:
    notes = reply.span.output.get("adapted")
    return Finding("note", "; ".join(notes)) if notes else None


def _check_usage(reply: Reply) -> Finding:
    if not (usage := reply.span.usage):
        return Finding("note", "not reported, so tokens and cost will be unknown")
    return Finding("ok", f"reported, {'without' if usage.cached is None else 'with'} cached tokens")


async def _check_schemas(run: Run) -> Finding:
    # The prompt omits this word, so a reply contains it only if the schema is enforced.
    output_schema = get_output_schema(Literal["marzipan"])
    reply = await _send_prompt(
        run, _HELLO_PROMPT, **build_response_format(output_schema.schema, "schema")
    )
    if finding := _get_adaptation_finding(reply):
        return finding
    try:
        structured_output.parse_output(reply.text, output_schema, [])
    except structured_output.OutputParseError:
        return Finding("FAULT", 'silently ignored. Set typed_output="prompt".')
    return Finding("ok", "applied")


async def _check_tools(run: Run) -> Finding:
    question = "Where is parcel AB123? Use your tool."
    reply = await _send_prompt(run, question, tools=[{"type": "function", "function": _TOOL}])
    if reply.message.get("tool_calls"):
        return _get_adaptation_finding(reply) or Finding("ok", "the model called its tool")
    usage_with_tools = reply.span.usage
    usage_without_tools = (await _send_prompt(run, question, max_tokens=16)).span.usage
    if (
        usage_with_tools
        and usage_without_tools
        and usage_with_tools.input <= usage_without_tools.input + 5
    ):
        problem = "silently dropped: they add no tokens to the prompt"
        return Finding("FAULT", f"{problem}. Set native_tools=False.")
    if usage_with_tools and usage_without_tools:
        return Finding("note", "the model was shown its tool, and made no call")
    return Finding("FAULT", "no call was made, so they may be dropped. Try native_tools=False.")


async def _check_streaming(run: Run) -> Finding:
    reply = await _send_prompt(run, _HELLO_PROMPT, stream=True)
    return Finding("ok", "with usage") if reply.span.usage else Finding("note", "without usage")


async def _check_logprobs(run: Run) -> Finding:
    if (await _send_prompt(run, _HELLO_PROMPT, logprobs=True)).span.output.get("logprobs"):
        return Finding("ok", "reported")
    return Finding("note", "not reported, so a model cannot say how sure it is")


async def _check_responses_api(run: Run) -> Finding:
    async with run.model.copy_with_api("responses") as model:
        await _send_prompt(Run(model), _HELLO_PROMPT)
    return Finding("ok", "served")


async def _check_context(run: Run) -> Finding:
    def build_prompt(line_count: int) -> str:
        return f"The password is {_PASSWORD}.\n{_FILLER_LINE * line_count}What is the password?"

    short_reply, long_reply = [
        await _send_prompt(run, build_prompt(line_count)) for line_count in (10, 20)
    ]
    short_tokens, long_tokens = (
        reply.span.usage.input if reply.span.usage else 0 for reply in (short_reply, long_reply)
    )
    tokens_per_line = (
        (long_tokens - short_tokens) / 10 if long_tokens > short_tokens else len(_FILLER_LINE) / 4
    )
    line_count = max(20, int(0.75 * run.model.context_tokens / tokens_per_line))
    sent_tokens = round(short_tokens + (line_count - 10) * tokens_per_line)
    try:
        await _send_prompt(run, build_prompt(line_count))
    except TrialError as error:
        if error.status != "truncated":
            raise
    span = run.trace.calls[-1]
    if long_tokens > short_tokens and span.usage and span.usage.input < 0.9 * sent_tokens:
        problem = (
            f"silently cut: {sent_tokens:,} tokens were sent, and {span.usage.input:,} were read"
        )
        return Finding("FAULT", f"{problem}. Raise the server's context size.")
    if long_tokens > short_tokens or _PASSWORD in get_message_text(span.output["message"]).lower():
        return Finding("ok", f"read about {sent_tokens:,} tokens whole")
    state: Literal["note", "FAULT"] = "FAULT" if _PASSWORD in short_reply.text.lower() else "note"
    return Finding(state, f"the start of {sent_tokens:,} tokens was not recalled, so it may be cut")


_CHECKS = {
    "JSON schemas": _check_schemas,
    "Tools": _check_tools,
    "Streams": _check_streaming,
    "Logprobs": _check_logprobs,
    "Responses API": _check_responses_api,
    "Context": _check_context,
}
