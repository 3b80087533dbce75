import pytest
import torch

from scripts.soak.__main__ import main
from scripts.soak.kinds import KINDS
from scripts.soak.traffic import ChatWithPictures, Completion, Embeddings
from tests.pooling import reference_embedding


def test_a_short_soak_loses_nothing(capsys):
    assert main(["--kinds", "dense", "--requests", "160"]) == 0
    assert " 0 lost or wrong" in capsys.readouterr().out


@pytest.mark.parametrize("allowed", [None, [20, 57]])
def test_the_soak_notices_a_wrong_or_missing_token(tiny_model, allowed):
    request = Completion([5, 6, 7], length=1, allowed=allowed)
    assert not request.is_right(tiny_model())
    verdicts = []
    for token in range(256):
        request.output = [token]
        verdicts.append(request.is_right(tiny_model()))
    assert sum(verdicts) == 1


def test_the_soak_notices_the_answer_to_another_picture(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    model = KINDS["images"](tmp_path).model
    request = ChatWithPictures([5, 6, 7], length=4)
    pictures = request.pictures()
    assert pictures
    for _ in range(request.length):
        request.output.append(0)
        request.output[-1] = int(request.logprobs(model)[-1].argmax())
    assert request.is_right(model)
    monkeypatch.setattr(request, "pictures", lambda: [image.rotate(180) for image in pictures])
    assert not request.is_right(model)


def test_the_soak_notices_embeddings_that_are_swapped_or_missing(tmp_path):
    model = KINDS["embeddings"](tmp_path).model
    request = Embeddings([[5, 6, 7], [5, 6, 8]])
    assert not request.is_right(model)
    states = torch.stack([reference_embedding(model, x, "CLS") for x in request.prompts])
    request.vectors = (states / states.norm(dim=1, keepdim=True)).tolist()
    assert request.is_right(model)
    request.vectors.reverse()
    assert not request.is_right(model)
