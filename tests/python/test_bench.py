import json
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Peers explain their refusals.


@pytest.fixture(autouse=True)
def harness(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import harness

    monkeypatch.setattr(harness, "TOUCHED_BYTES", 1e5)
    monkeypatch.setattr(harness, "SHORTEST_SAMPLE_US", 1)
    yield harness
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


def record_of(script, path, *arguments):
    assert script.main(["--smoke", "--rounds", "2", "--json", str(path), *arguments]) == 0
    return json.loads(path.read_text())


def test_gemm(tmp_path):
    import gemm

    record = record_of(gemm, tmp_path / "gemm.json", "--no-humming")
    assert [len(result["samples_us"]) for result in record["results"]] == [2] * 20
    assert all(result["error_share"] <= 1 for result in record["results"])
    assert record["bars"][-1]["verdict"] == "not measured"


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN would plan every shape, slowly")
def test_every_attention_suite(tmp_path):
    import attention

    record = record_of(attention, tmp_path / "attention.json")
    ours = [result for result in record["results"] if result["kernel"].startswith("rafter")]
    assert len(ours) == 12 + 4 + 12 + 8 + 2
    assert len(record["bars"]) == 13


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN would plan every shape, slowly")
def test_attention_backward(tmp_path):
    import attention_backward

    record = record_of(attention_backward, tmp_path / "backward.json")
    ours = [result for result in record["results"] if result["kernel"].startswith("rafter")]
    assert len(ours) == 16
    assert all(0 < result["error_share"] <= 1 for result in ours)


def test_moe_backward(tmp_path):
    import moe_backward

    record = record_of(moe_backward, tmp_path / "training.json")
    ours = [result for result in record["results"] if result["kernel"].startswith("rafter")]
    assert len(ours) == 7
    assert all(0 < result["error_share"] <= 1 for result in ours)


def test_a_preset(tmp_path, capsys):
    import attention

    record = record_of(attention, tmp_path / "preset.json", "--preset", "ampere-a100")
    assert record["preset"] == "ampere-a100"
    assert record["results"][0]["tokens_per_s"] > 0
    assert [bar["required"] for bar in record["bars"]] == [1.8, 1.2]
    assert "| Floor: ampere-a100, over plain PyTorch | 1.80 |" in capsys.readouterr().out


def test_every_moe_suite(tmp_path):
    import moe

    record = record_of(moe, tmp_path / "moe.json", "--without", "compiled", "deepspeed")
    assert len(record["results"]) == 15 * 4 + 6 + 6 * 2 + 2 * 3
    assert not any(result["failure"] for result in record["results"])
    for bar in record["bars"]:
        left_out = bar["name"].endswith(("compiled", "DeepSpeed"))
        assert (bar["verdict"] == "not measured") == left_out


def test_a_wrong_result_has_no_time(tmp_path, monkeypatch):
    import gemm

    linear = gemm.rafter.linear
    monkeypatch.setattr(gemm.rafter, "linear", lambda x, w: linear(x, w, scale=1.02))
    path = tmp_path / "gemm.json"
    assert gemm.main(["--smoke", "--rounds", "1", "--no-humming", "--json", str(path)]) == 1
    assert {bar["verdict"] for bar in json.loads(path.read_text())["bars"]} == {"not measured"}


def test_a_whole_model(tmp_path):
    import model

    record = record_of(model, tmp_path / "model.json", "--layers", "2")
    ours = [result for result in record["results"] if result["kernel"].startswith("rafter")]
    assert [0 < result["error_share"] <= 1 for result in ours] == [True] * 4
    assert [bar["required"] for bar in record["bars"]] == [1.2, 1.2, 1, 3]
