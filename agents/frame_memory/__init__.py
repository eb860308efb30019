"""The preprocessors, policies, burn-in and agent that go with `replay.frame_memory`."""

from agents.frame_memory.agent import DoubleQNAgent, create_model, huber_loss
from agents.frame_memory.playing import memory_burn_in
from agents.frame_memory.policies import (
    GreedyEpsilonPolicy,
    GreedyPolicy,
    LinearDecayGreedyEpsilonPolicy,
    UniformRandomPolicy,
)
from agents.frame_memory.preprocessors import (
    AtariPreprocessor,
    HistoryPreprocessor,
    NumpyPreprocessor,
    Preprocessor,
    PreprocessorSequence,
)

__all__ = [
    "AtariPreprocessor",
    "DoubleQNAgent",
    "GreedyEpsilonPolicy",
    "GreedyPolicy",
    "HistoryPreprocessor",
    "LinearDecayGreedyEpsilonPolicy",
    "NumpyPreprocessor",
    "Preprocessor",
    "PreprocessorSequence",
    "UniformRandomPolicy",
    "create_model",
    "huber_loss",
    "memory_burn_in",
]
