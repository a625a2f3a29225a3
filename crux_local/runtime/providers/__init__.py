"""A module for each model API, with `specs(tools)` and `respond(tools, reply, approvals)`.

They take the SDK's objects or plain dicts, give plain dicts, and import no SDK.
"""
