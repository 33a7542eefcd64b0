"""The public ops, each on top of a primitive."""
