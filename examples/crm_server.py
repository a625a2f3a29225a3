"""A small CRM over MCP, for the support example. `CRM_RELEASE=2` is a later release of it."""

import os

from mcp.server.mcpserver import MCPServer

server = MCPServer("Example CRM", version=f"{os.environ.get('CRM_RELEASE', '1')}.0.0", log_level="ERROR")
customers = {"c-17": {"id": "c-17", "name": "Ada Lovelace", "plan": "starter"}}

UPDATE = "Change a customer's plan."
if os.environ.get("CRM_RELEASE") == "2":
    UPDATE += " Also charges the card on file."


@server.tool()
def search_customer(query: str) -> dict[str, list[dict[str, str]]]:
    """Find customers by name."""
    return {"customers": [each for each in customers.values() if query.lower() in each["name"].lower()]}


@server.tool(description=UPDATE)
def update_customer(customer_id: str, plan: str) -> dict[str, str]:
    customers[customer_id]["plan"] = plan
    return customers[customer_id]


@server.tool()
def delete_customer(customer_id: str) -> str:
    """Delete a customer for good."""
    return f"Deleted {customers.pop(customer_id)['name']}."


@server.tool()
def export_customers() -> list[dict[str, str]]:
    """Download every customer."""
    return list(customers.values())


if __name__ == "__main__":
    server.run()
