"""Offline RL: datasets of episodes, mini-batches, scorers, scalers, and logged replay."""

from replay.offline.batch import TransitionMiniBatch
from replay.offline.dataset import MDPDataset, load_dataset
from replay.offline.episode import Episode
from replay.offline.evaluation import evaluate_on_environment
from replay.offline.files import save_dataset
from replay.offline.fixed_buffer import FixedReplayBuffer
from replay.offline.scalers import (
    ClipRewardScaler,
    MinMaxActionScaler,
    MinMaxRewardScaler,
    MinMaxScaler,
    MultiplyRewardScaler,
    PixelScaler,
    ReturnBasedRewardScaler,
    StandardRewardScaler,
    StandardScaler,
    create_action_scaler,
    create_reward_scaler,
    create_scaler,
)
from replay.offline.scorers import (
    average_value_estimation_scorer,
    compare_continuous_action_diff,
    compare_discrete_action_match,
    compute_lambda_return,
    continuous_action_diff_scorer,
    discounted_sum_of_advantage_scorer,
    discrete_action_match_scorer,
    dynamics_observation_prediction_error_scorer,
    dynamics_prediction_variance_scorer,
    dynamics_reward_prediction_error_scorer,
    initial_state_value_estimation_scorer,
    soft_opc_scorer,
    td_error_scorer,
    value_estimation_std_scorer,
)
from replay.offline.tensors import TensorFlowMiniBatch, TorchMiniBatch
from replay.offline.transition import Transition

__all__ = [
    "ClipRewardScaler",
    "Episode",
    "FixedReplayBuffer",
    "MDPDataset",
    "MinMaxActionScaler",
    "MinMaxRewardScaler",
    "MinMaxScaler",
    "MultiplyRewardScaler",
    "PixelScaler",
    "ReturnBasedRewardScaler",
    "StandardRewardScaler",
    "StandardScaler",
    "TensorFlowMiniBatch",
    "TorchMiniBatch",
    "Transition",
    "TransitionMiniBatch",
    "average_value_estimation_scorer",
    "compare_continuous_action_diff",
    "compare_discrete_action_match",
    "compute_lambda_return",
    "continuous_action_diff_scorer",
    "create_action_scaler",
    "create_reward_scaler",
    "create_scaler",
    "discounted_sum_of_advantage_scorer",
    "discrete_action_match_scorer",
    "dynamics_observation_prediction_error_scorer",
    "dynamics_prediction_variance_scorer",
    "dynamics_reward_prediction_error_scorer",
    "evaluate_on_environment",
    "initial_state_value_estimation_scorer",
    "load_dataset",
    "save_dataset",
    "soft_opc_scorer",
    "td_error_scorer",
    "value_estimation_std_scorer",
]
