import fcntl
import os
from unittest.mock import patch

import pytest

from hpu_attn.device import recipe_cache

CONFIG = "PT_HPU_RECIPE_CACHE_CONFIG"


@pytest.fixture
def recipes(tmp_path):
    """The default folder, in use."""
    with patch.dict(os.environ, {"XDG_CACHE_HOME": str(tmp_path)}, clear=True):
        os.environ[CONFIG] = recipe_cache.default_config()
        yield tmp_path / "hpu_attn/recipes"


@pytest.mark.parametrize(
    ("name", "shared", "own"),
    [
        (CONFIG, "/nfs/cache/,True,8192", "/nfs/cache/rank3,True,8192"),
        (CONFIG, "cache", "cache/rank3"),
        (CONFIG, ",", ","),
        ("PT_RECIPE_CACHE_PATH", "/nfs/cache", "/nfs/cache/rank3"),
    ],
)
def test_a_folder_that_the_user_names_is_divided_only_by_rank(name, shared, own):
    with patch.dict(os.environ, {name: shared}, clear=True):
        recipe_cache.use_folder("abc")
        assert dict(os.environ) == {name: shared}
        recipe_cache.use_folder("abc", rank=3)
        assert dict(os.environ) == {name: own}


def test_each_thing_that_is_served_has_its_own_part_of_the_default_folder(recipes):
    recipe_cache.use_folder("first")
    assert os.environ[CONFIG] == f"{recipes}/served-first,false,8192"
    recipe_cache.use_folder("second", rank=1)
    assert os.environ[CONFIG] == f"{recipes}/served-second/rank1,false,8192"


def test_the_least_recently_used_go_beyond_the_limit_unless_they_are_in_use(recipes):
    names = ["served-busy", "served-again", "served-old", "mine", "served-newer", "served-newest"]
    for day, name in enumerate(names):
        (recipes / name / "rank0").mkdir(parents=True)
        with open(recipes / name / "rank0/1.recipe", "wb") as recipe:
            recipe.truncate(3 * 2**30)  # Two fit in the limit. The file is sparse.
        (recipes / name / "in_use").touch()
        os.utime(recipes / name / "in_use", (day * 86400, day * 86400))
    with open(recipes / "served-busy/in_use") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        recipe_cache.use_folder("again")
    assert {folder.name for folder in recipes.iterdir()} == set(names) - {"served-old"}
    assert (recipes / "served-again/in_use").stat().st_mtime > 10 * 86400
