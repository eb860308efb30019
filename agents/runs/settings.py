"""Compares the settings of a checkpoint with those of the process that resumes it."""

import re
from collections.abc import Callable, Collection

# A run cannot go on if one of these parameters of ours changes: the weights, the optimizer's
# state or the stored steps would mean something else. Shapes are checked again as they load.
FIXED = frozenset(
    {
        "action_masks",
        "agent",
        "dueling",
        "environment",
        "environment_name",
        "filters",
        "frame_skip",
        "game_name",
        "hidden_size",
        "hidden_sizes",
        "keep_dicts",
        "network",
        "noisy",
        "num_atoms",
        "num_envs",
        "observation_dtype",
        "observation_shape",
        "observed_indices",
        "optimizer",
        "quantile_embedding_dim",
        "scale",
        "screen_size",
        "seed",
        "stack_size",
        "two_estimators",
        "vmax",
        "vmin",
    }
)


def changes(
    saved: dict[str, str],
    present: dict[str, str],
    bound: Collection[str],
    is_ours: Callable[[str], bool],
) -> list[str]:
    """Returns a line for each setting that differs. Raises ValueError if one must not.

    What a user's own parameter means is not known, whatever its name, so it may always change.
    A parameter that is new since the checkpoint is no change, unless gin has `bound` it.
    """
    # A seed that was given as a numpy scalar has been saved as "np.int64(7)".
    if match := re.fullmatch(r"np\.\w+\((\d+)\)", saved.get("Runner.seed", "")):
        saved = {**saved, "Runner.seed": match[1]}
    if "Runner.num_envs" in present:
        saved = {"Runner.num_envs": "1", **saved}  # Format 1 knew no other.
    present = {name: value for name, value in present.items() if name in saved or name in bound}
    # A binding that no call took is no change either: it gets a warning of its own.
    saved = {name: value for name, value in saved.items() if name in present or name not in bound}
    lines = []
    refused = []
    for name in sorted(saved.keys() | present.keys()):
        if saved.get(name) != present.get(name):
            lines.append(f"{name}: {saved.get(name, 'unset')} -> {present.get(name, 'unset')}")
            # A setting that only one side has may have just moved between gin and Python.
            in_both = name in saved and name in present
            if in_both and name.rpartition(".")[2] in FIXED and is_ours(name):
                refused.append(lines[-1])
    if refused:
        raise ValueError(
            f"This run cannot resume with {'; '.join(refused)}. "
            "Undo that change, or use another base_dir."
        )
    return lines
