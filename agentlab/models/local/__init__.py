"""The embedded model. Its libraries are an extra, imported only when a call needs them."""

from agentlab.errors import ModelUnavailable
from agentlab.models.address import Address
from agentlab.models.local.catalog import Weights, find_weights

__all__ = ["Weights", "find_weights", "serve_weights"]


def serve_weights(weights: Weights) -> Address:
    """Return the address of the embedded server for `weights`, starting it if necessary."""
    try:
        from agentlab.models.local import server
    except ImportError as error:
        raise ModelUnavailable(
            f"This call is not in the recording, and running {weights.name} needs the `local` "
            f"extra ({error.name} is missing). In the agentlab checkout, run `make lab` or "
            '`pip install ".[local]"`.'
        ) from None
    return server.ensure_server(weights)
