"""The saved format, which docs/file-format.md specifies."""
