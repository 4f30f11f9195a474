"""Tell whether the ranks' backwards belong together.

A backward that bypasses the wrapper may be training, or an analysis that one rank makes alone, such as a
saliency map. It is taken for the latter if it stands at another point of the loop than its peers' do.
"""

from collections.abc import Sequence

# The bits of an origin: it follows a forward of the wrapper; the module is in eval mode; it adds to gradients
# that the optimizer has already used.
_WRAPPER, _EVAL_MODE, _SPENT_GRADIENTS = 1, 2, 4
_SIGNS = {_EVAL_MODE: "in eval mode", _SPENT_GRADIENTS: "between the optimizer's step and zero_grad()"}


def origin_of(follows_forward: bool, is_in_eval_mode: bool, has_spent_gradients: bool) -> int:
    """Where in the loop a backward stands, as bits that ranks can compare."""
    return follows_forward * _WRAPPER | is_in_eval_mode * _EVAL_MODE | has_spent_gradients * _SPENT_GRADIENTS


def find_stray(origins: Sequence[int]) -> tuple[int, str] | None:
    """An origin among the ranks' that does not belong with the others, and what shows that."""
    wrapped = [origin for origin in origins if origin & _WRAPPER]
    for origin in origins if 0 < len(wrapped) < len(origins) else ():
        for sign, words in _SIGNS.items():
            if origin not in wrapped and origin & sign and not any(other & sign for other in wrapped):
                return origin, words
    return None
