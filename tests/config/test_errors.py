import pytest

from hpu_attn.config.errors import InputError, finite_float


def test_an_int_too_large_for_a_float_is_refused_by_name():
    with pytest.raises(InputError, match=r"scale=10+ must be a finite number"):
        finite_float("scale", 10**400)
