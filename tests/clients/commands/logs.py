"""What Megatron's training loops leave behind."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def losses(folder):
    """From TensorBoard's file: on the console, the second loss of a process is the mean of two steps from 0.16."""
    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars("lm loss")]


def go_back(checkpoints, step):
    """Make an earlier checkpoint the latest, as if the run had stopped there."""
    (checkpoints / "latest_checkpointed_iteration.txt").write_text(str(step))
    for state in checkpoints.glob("latest_train_state.pt"):
        state.write_bytes((checkpoints / f"iter_{step:07}" / "train_state.pt").read_bytes())
