"""Reading and applying a JSON Schema from a server, which is trusted neither to be valid nor to be quick."""
