"""The shop as an MCP server over stdio: `python -m shop.server`."""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

from shop import Shop

if __name__ == "__main__":
    shop, server = Shop(), MCPServer("shop")
    server.add_tool(shop.order_status, annotations=ToolAnnotations(read_only_hint=True))
    server.add_tool(shop.cancel_order)
    server.run()
