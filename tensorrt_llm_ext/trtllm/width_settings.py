"""The operator's choice of widths, from the environment."""

import os


def graph_widths(max_beam_width: int) -> set[int]:
    """The widths that get CUDA graphs. Others run eagerly: each costs start-up time and memory."""
    if "TLLM_EXT_GRAPH_WIDTHS" in os.environ:
        return _listed_widths("TLLM_EXT_GRAPH_WIDTHS", max_beam_width)
    return {1, max_beam_width, *ride_widths(max_beam_width)}


def ride_widths(max_beam_width: int) -> list[int]:
    """The widths whose passes take narrower beam requests too, ascending."""
    return sorted(_listed_widths("TLLM_EXT_RIDE_WIDTHS", max_beam_width))


def _listed_widths(variable: str, max_beam_width: int) -> set[int]:
    setting = os.environ.get(variable, "")
    words = [word.strip() for word in setting.split(",") if word.strip()]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ValueError(f"{variable} must list positive integers, such as 1,4,8; got {setting!r}")
    return {width for width in map(int, words) if width <= max_beam_width}
