"""The parts of `scripts/stage_upstream.py`. docs/upstreaming.md says what they make."""
