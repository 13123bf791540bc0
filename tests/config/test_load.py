import pytest

from otter.config.load import load_config, read_yaml
from otter.config.record import Period, Record, compute_digest
from otter.runtime.errors import OtterError
from otter.runtime.provenance import collect_provenance


def test_a_new_field_with_a_default_keeps_the_digest():
    class Before(Record):
        width: int

    class After(Before):
        extra: bool = False

    assert (
        compute_digest(After(width=1))
        == compute_digest(Before(width=1))
        != compute_digest(After(width=1, extra=True))
    )


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (2020, "2020-01-01 00:00 to 2020-12-31 23:59"),
        (["2019-12", "2020-02"], "2019-12-01 00:00 to 2020-02-29 23:59"),
        (["2020-01-05T06:00+01:00", "2020-01-06"], "2020-01-05 05:00 to 2020-01-06 23:59"),
    ],
)
def test_periods_include_both_ends(written, expected):
    period = Period.model_validate(written)
    assert str(period) == expected
    assert Period.model_validate(period.to_dict()) == period


def test_a_repeated_key_is_rejected(tmp_path):
    (tmp_path / "a.yaml").write_text("model:\n  width: 64\nseeds: 2\nmodel:\n  heads: 4\n")
    with pytest.raises(OtterError, match="line 4 repeats the key 'model'"):
        read_yaml(tmp_path / "a.yaml")


def test_an_invalid_date_is_named(tmp_path):
    (tmp_path / "a.yaml").write_text("dataset: {period: 2020-02-30}")
    with pytest.raises(OtterError, match=r"dataset\.period.*'2020-02-30' is not a date"):
        load_config("paper", read_yaml(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    "text",
    [
        "a: &a {b: *a}",
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60)),
    ],
    ids=["itself", "doubling"],
)
def test_recursive_and_exponential_aliases_are_rejected(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(OtterError, match="aliases written out"):
        read_yaml(tmp_path / "a.yaml")


def test_provenance_has_the_version_of_the_source_and_not_of_its_installation(monkeypatch):
    monkeypatch.setattr("otter.runtime.provenance.__version__", "99.0")
    assert collect_provenance()["versions"]["otter-weather"] == "99.0"
