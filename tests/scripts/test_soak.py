from scripts import soak


def test_a_short_soak_loses_nothing(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # It saves a second import of vLLM.
    assert soak.main(["--requests", "160"]) == 0
    assert " 0 lost or wrong" in capsys.readouterr().out


def test_the_soak_notices_a_wrong_or_missing_token(tiny_model):
    request = soak.Request([5, 6, 7], length=1, sampled=False, stream=False, cancel_after=None)
    assert not request.is_right(tiny_model())
    verdicts = []
    for token in range(256):
        request.output = [token]
        verdicts.append(request.is_right(tiny_model()))
    assert sum(verdicts) == 1
