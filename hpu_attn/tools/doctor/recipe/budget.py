"""Keeps the work of reading a recipe in proportion to its size.

A few lines can double a variable, or call a function, any number of times. So a reader pays for
each step and for each character that it produces.
"""

from dataclasses import dataclass

from hpu_attn.config.errors import InputError

_CHARACTERS_PER_STEP = 32  # About this many take as long as a step.
_STEPS_AT_FIRST = 100_000
_STEPS_PER_CHARACTER = 8


@dataclass
class Budget:
    allowed_steps: float = _STEPS_AT_FIRST
    spent_steps: float = 0

    def allow_for(self, text: str) -> None:
        self.allowed_steps += _STEPS_PER_CHARACTER * len(text)

    def spend(self, steps: int = 0, characters: int = 0) -> None:
        self.spent_steps += steps + characters / _CHARACTERS_PER_STEP
        if self.spent_steps > self.allowed_steps:
            raise InputError(
                "its variables, loops or functions expand to more than the limit for a file of "
                "its size."
            )
