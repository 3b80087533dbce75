"""The images of every family on the double. The suite has no time for it: see docs/testing.md."""

import pytest

from tests.device.on_double.images import check_on_one_card, check_on_two_cards
from tests.images import IMAGE_MODELS


@pytest.mark.parametrize("family", IMAGE_MODELS)
def test_one_card_matches_transformers_and_nothing_compiles_late(tmp_path, family):
    check_on_one_card(tmp_path, family)


@pytest.mark.parametrize("family", IMAGE_MODELS)
def test_two_cards_match_transformers(tmp_path, family):
    check_on_two_cards(tmp_path, family)
