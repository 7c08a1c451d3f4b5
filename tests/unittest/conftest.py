import pytest
import torch

from tensorrt_llm_ext.vocabulary import Vocabulary
from tests.harness import models

from .moving_beams import needs_gpu


@pytest.fixture(
    params=[
        pytest.param({"dtype": torch.float32}, id="numpy"),
        pytest.param({"dtype": torch.float64}, id="torch"),  # takes the code that a GPU takes
        pytest.param({"device": "cuda"}, id="cuda", marks=needs_gpu),
    ]
)
def place(request):
    """Where the logits lie, as arguments of `Tensor.to`."""
    return request.param


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(models.tokenizer("llama"))
