"""Runs whole requests through any host, and asks `transformers` for the right answers."""

from .requests import Answer, Output, Request, answer_of, sampling_params

__all__ = ["Answer", "Output", "Request", "answer_of", "sampling_params"]
