import pytest


@pytest.fixture
def interrupt_training(monkeypatch):
    """A function that makes a trainer class raise KeyboardInterrupt once, just before a checkpoint.

    It returns a list that records the first update of each interval.
    """

    def patch_trainer(trainer_class, checkpoint_number):
        run_updates = trainer_class.run_updates
        first_updates = []

        def run_updates_and_interrupt(trainer, updates, rng):
            first_updates.append(updates.start)
            yield from run_updates(trainer, updates, rng)
            if len(first_updates) == checkpoint_number:
                raise KeyboardInterrupt

        monkeypatch.setattr(trainer_class, "run_updates", run_updates_and_interrupt)
        return first_updates

    return patch_trainer
