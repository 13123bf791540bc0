import torch

from otter.bench import score


def test_scorer_and_reference_agree(monkeypatch):
    monkeypatch.setattr(score, "GRID", (9, 16))
    record = score.measure_score(torch.device("cpu"))
    assert record["crps_difference"] < 1e-5
    assert {"seconds", "plain_seconds", "seconds_per_start_and_lead_5_member"} <= record.keys()
