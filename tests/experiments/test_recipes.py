import json
import subprocess
import sys
from dataclasses import replace

import pytest

from lipspline.conventions import WANG_FEATURES
from lipspline.errors import InputError
from lipspline.recipes import RECIPES, Recipe, get_recipe
from lipspline.words.registry import CLASSIFIERS


def test_importing_recipes_loads_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, lipspline.recipes; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("name", RECIPES)
def test_round_trip_through_json(name):
    recipe = get_recipe(name, "spline", feature_weights=(1, 2))
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe


def test_another_classifier_brings_its_own_options():
    assert get_recipe("wang2008").options == {"order": 4, "knots": 1}
    assert get_recipe("wang2008", "multi-spline").options == {"order": 4, "knots": 3}
    assert get_recipe("luettin1996", "hmm").options["mixtures"] == 1
    assert get_recipe("luettin1996", "spline", knots=2).build().options["knots"] == 2


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_classifier_does_not_change_the_features(name, classifier):
    assert get_recipe(name, classifier).columns == get_recipe(name).columns


def test_default_classifier_is_told_the_number_of_encoder_columns():
    names = (*WANG_FEATURES, "encoder1", "encoder2")
    assert get_recipe().build(names).options["encoder_features"] == 2
    assert get_recipe(classifier="hmm").build(names).options == get_recipe(classifier="hmm").build().options


def test_columns(make_corpus):
    names = ("double.mode1", "double.mode2", "double.scale", "double.profile1", "single.mode1")
    recipe = get_recipe("luettin1996")
    extracted = make_corpus(names=names, settings={"recipe": "luettin1996"})
    assert recipe.select(extracted).feature_names == names[:3]
    assert recipe.select(make_corpus(names=("mine", "too"))).feature_names == ("mine", "too")
    with pytest.raises(InputError, match="recipe luettin1996, not wang2008"):
        get_recipe("wang2008").select(extracted)
    with pytest.raises(InputError, match="lack width"):
        replace(recipe, columns=("width",)).select(extracted)


@pytest.mark.parametrize("names", [("wang",), ("default", "svm")])
def test_unknown_names(names):
    with pytest.raises(InputError, match="choose from"):
        get_recipe(*names)
