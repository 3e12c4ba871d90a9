"""The `code-interpreter-v1` template."""

TEMPLATE = "code-interpreter-v1"
PORT = 49999


def prepare(api):
    """Its first use takes a boot, and longer than the SDKs wait for a create."""
    api.create(template=TEMPLATE).destroy()
