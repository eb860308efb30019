"""Compares the settings of a checkpoint with those of the process that resumes it."""

# A run cannot go on if a parameter of one of these names changes: the weights, the optimizer's
# state or the stored steps would mean something else. Shapes are checked again as they load.
FIXED = frozenset(
    {
        "agent",
        "dueling",
        "environment",
        "environment_name",
        "frame_skip",
        "game_name",
        "hidden_size",
        "hidden_sizes",
        "network",
        "noisy",
        "num_atoms",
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


def changes(saved: dict[str, str], present: dict[str, str]) -> list[str]:
    """Returns a line for each setting that differs. Raises ValueError if one must not."""
    lines, refused = [], []
    for name in sorted(saved.keys() | present.keys()):
        if saved.get(name) != present.get(name):
            lines.append(f"{name}: {saved.get(name, 'unset')} -> {present.get(name, 'unset')}")
            # A setting that only one side has may have just moved between gin and Python.
            if name.rpartition(".")[2] in FIXED and name in saved and name in present:
                refused.append(lines[-1])
    if refused:
        raise ValueError(
            f"This run cannot resume with {'; '.join(refused)}. "
            "Undo that change, or use another base_dir."
        )
    return lines
