"""The one way into the store. `pipeline` takes each request through four stages:

`formats` decodes it, `instrumentations` interprets its spans, `redaction` applies the privacy rules, and `storing`
writes the result.
"""
