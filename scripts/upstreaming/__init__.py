"""What `stage_upstream.py` and `record_upstream.py` are made of."""
