"""First on the trial process's path. xgrammar imports these two for helpers that compiling doesn't call, and
the real ones would take that process seconds and most of its memory."""
