"""What happens to logits and tokens: pipelines, sampling and observers. No model is needed."""

from .adapters import from_llama_cpp, from_transformers
from .biases import AllowOnly, Ban, RankBias, TokenBias
from .measures import Logprob, Measures, Metrics
from .observers import Event, Observers
from .pipeline import Pipeline
from .samplers import sample
from .stages import Stage
from .step import Step

__all__ = [
    "AllowOnly",
    "Ban",
    "Event",
    "Logprob",
    "Measures",
    "Metrics",
    "Observers",
    "Pipeline",
    "RankBias",
    "Stage",
    "Step",
    "TokenBias",
    "from_llama_cpp",
    "from_transformers",
    "sample",
]
