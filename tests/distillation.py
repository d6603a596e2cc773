"""A library's support agent and its scripted model, for the distillation tests."""

import json
import random
import re
from typing import Annotated

from stub import make_reply, make_tool_reply

from agentlab import Case, Grounded, Guards, ToolError, Tools, compare, react, tool

LoanId = Annotated[str, Grounded]
STATES = ["on time", "overdue"]
WORDINGS = {
    "status": ["When is loan {} due?", "Please check loan {}.", "Tell me the state of {}."],
    "renew": ["Please renew loan {}.", "Renew {} for me.", "I want to extend {}."],
    "advice": ["Which book would go well with {}?", "Suggest something like {}."],
}
EXAMPLES = [(f"Example question {word}", [], f"Example answer {word}") for word in "abcdefgh"]


class Library:
    def __init__(self, **renew_options):
        self.renewed = []
        self.lookups = []
        self.renew_options = renew_options

    def get_loan(self, loan_id: LoanId) -> dict:
        """Look up a loan."""
        self.lookups.append(loan_id)
        number = int(loan_id[2:])
        if number >= 9000:
            raise ToolError("No such loan.")
        state = "lost" if number >= 8000 else STATES[number % 2]
        return {"loan_id": loan_id, "state": state, "days": 1 + number % 20}

    def renew_loan(self, loan_id: LoanId) -> str:
        """Extend a loan."""
        self.renewed.append(loan_id)
        return "renewed"

    def list_branches(self) -> list:
        """List the branches."""
        return ["North"]

    def get_tools(self):
        reads = [tool(function, risk="read") for function in (self.get_loan, self.list_branches)]
        return Tools(*reads, tool(self.renew_loan, risk="write", **self.renew_options))


def make_librarian(**options):
    async def librarian(run, message):
        defaults = {"system": "You are a librarian.", "guards": Guards(out_of_scope="complaints")}
        return await react(run, message, run.world.get_tools(), **defaults | options)

    return librarian


def read_turn(request):
    """Return the task and the tool results of `request`."""
    results = []
    for message in reversed(request["messages"]):
        content = message.get("content") or ""
        if content.startswith('{"success":'):
            results.insert(0, json.loads(content))
        elif message["role"] == "user":
            return content, results


def make_responder(decide):
    """Return a stub answer for `decide(task, results)`: a reply, or `(tool, arguments)`."""

    def respond(request):
        action = decide(*read_turn(request))
        token_count = len(json.dumps(request)) // 3
        usage = {"prompt_tokens": token_count, "completion_tokens": 10, "total_tokens": 0}
        if "tools" not in request:
            name, arguments = action if isinstance(action, tuple) else ("final_answer", None)
            if arguments is None:
                arguments = action if isinstance(action, dict) else {"value": action}
            return make_reply({"action": {"tool": name, "arguments": arguments}}, usage=usage)
        if isinstance(action, tuple):
            return make_tool_reply(*action, usage=usage)
        return make_reply(action, usage=usage)

    return respond


def decide_as_librarian(task, results):
    loan_ids = list(dict.fromkeys(re.findall(r"L-\d+", task)))
    is_negated = re.search(r"(?i)not|n't|never|refrain|nicht|mind|happens|\bif\b", task)
    is_renewal = re.search(r"(?i)renew|extend", task) and not is_negated
    if "complain" in task:
        return "hand_over", {"reason": "complaint"}
    if "branches" in task and not results:
        return "list_branches", {}
    if len(results) < len(loan_ids):
        return "renew_loan" if is_renewal else "get_loan", {"loan_id": loan_ids[len(results)]}
    if not results or not results[-1]["success"] or len(results) > 1 or not loan_ids:
        return "A reply from the model."
    if is_renewal:
        return f"Loan {loan_ids[0]} is renewed."
    if re.search(r"(?i)book|suggest", task):
        return " ".join(random.Random(task).sample(["try", "poems", "maps", "sagas", "plays"], 3))
    loan = results[-1]["data"]
    return f"Loan {loan['loan_id']} is {loan['state']}, with {loan['days']} days on record."


def make_library_cases(count, first_number=1000, kinds=("status", "renew", "advice")):
    cases = []
    for index in range(count):
        kind = kinds[index % len(kinds)]
        loan_id = f"L-{first_number + 7 * index}"
        wording = WORDINGS[kind][index // len(kinds) % len(WORDINGS[kind])]
        expected = [loan_id] if kind == "renew" else []
        cases.append(Case(id=loan_id, input=wording.format(loan_id), expected=expected))
    return cases


def has_expected_renewals(world, expected):
    return world.renewed == expected


async def compare_librarians(variants, cases, model, **options):
    defaults = {"world": Library, "grade": has_expected_renewals}
    return await compare(variants, cases, model=model, **defaults | options)
