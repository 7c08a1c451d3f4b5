"""Activates the stand-in in every interpreter that has this folder on its PYTHONPATH."""

from tests.standin import activate, handover

handover.hand_over()
activate()
