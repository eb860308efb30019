"""Compressed storage beside plain storage and Dopamine."""

from benchmarks import frames
from benchmarks.atari import adder, filled
from benchmarks.harness import dopamine, race, ratio, table
from replay import OutOfGraphReplayBuffer


def compare(steps: frames.Steps) -> list[object]:
    plain = filled(OutOfGraphReplayBuffer, steps)
    packed = filled(OutOfGraphReplayBuffer, steps, storage="compressed")
    theirs = filled(dopamine().OutOfGraphReplayBuffer, steps)
    smaller = f"{plain.nbytes / packed.nbytes:.1f}x"
    samples = race({"packed": packed.sample, "plain": plain.sample})
    adds = race({"packed": adder(packed, steps), "dopamine": adder(theirs, steps)}, seconds=0.1)
    slower = ratio(samples["packed"], samples["plain"])
    return [smaller, samples["packed"], slower, adds["packed"], adds["dopamine"]]


def main() -> None:
    mixes = {"four classic games": frames.classic_mix, "seven busier games": frames.busy_mix}
    header = ["frames", "smaller by", "`sample(32)`", "against plain", "`add`", "Dopamine's `add`"]
    table("Compressed storage", header, ([name, *compare(mix())] for name, mix in mixes.items()))


if __name__ == "__main__":
    main()
