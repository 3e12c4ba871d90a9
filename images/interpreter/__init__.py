"""The guest's server for E2B's code interpreter SDKs. See docs/code-interpreter.md."""
