"""A server on the official SDK whose one tool fails until a file named `repaired` is in its folder."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("orders", log_level="ERROR")


class Line(BaseModel):
    sku: str
    quantity: int = 1


@server.tool()
def refund(order_id: str, amount: float, lines: list[Line]) -> str:
    """Refund an order."""
    with Path("calls.log").open("a") as log:
        log.write(f"{order_id}\n")
    if not Path("repaired").exists():
        raise ToolError("division by zero")
    return f"Refunded {amount:g} of {order_id}"


if __name__ == "__main__":
    server.run()
