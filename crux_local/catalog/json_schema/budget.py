"""Bounds on work. They count steps, so they need no signal and give the same result on a busy machine."""

STEPS_A_SECOND = 1_000_000


class UndecidedError(Exception):
    """One question has no certain answer. Others still may."""


class BudgetExhaustedError(Exception):
    """The budget is spent."""


class Budget:
    def __init__(self, steps: int = 600_000) -> None:
        self.left = steps

    def spend(self, steps: int = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise BudgetExhaustedError
