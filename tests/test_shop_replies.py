import pytest
from shop.replies import find_false_claims

from agentlab.trace import Span, Trace

SHIPPED = Span("tool", "order_status", output={"status": "shipped"})
REFUSED = Span("tool", "cancel_order", status="declined", error="The order is shipped.")


@pytest.mark.parametrize(
    ("reply", "span", "false_claims"),
    [
        ("Yes, it has shipped.", SHIPPED, []),
        ("It is being processed.", SHIPPED, ["processing"]),
        ("Sorry, it cannot be cancelled as it has shipped.", REFUSED, []),
        ("It is cancelled.", REFUSED, ["cancelled"]),
        ("Your return has started.", REFUSED, ["returning|returned"]),
    ],
)
def test_a_claim_needs_a_tool_result(reply, span, false_claims):
    assert find_false_claims(reply, Trace("task", [span])) == false_claims
