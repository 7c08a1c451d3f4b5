"""A fork needs none of this patch."""

EDITS = []
