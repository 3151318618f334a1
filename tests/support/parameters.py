"""Parameters of which only a share runs without --full."""

from collections.abc import Collection, Sequence

import pytest

from .share import pick


def one_for_each(names: Collection[str], choices: Sequence[str]) -> list[object]:
    """Parameters for every pair. Without --full, each name runs with only one of the choices."""
    return [
        pytest.param(name, choice, marks=() if choice == pick(choices, name) else pytest.mark.full)
        for name in names
        for choice in choices
    ]


def usually(names: Collection[str], *usual: str) -> list[object]:
    """Parameters for every name, of which only the `usual` ones run without --full."""
    assert set(usual) <= set(names)
    return [pytest.param(it, marks=() if it in usual else pytest.mark.full) for it in names]
