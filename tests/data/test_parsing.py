"""The canonical form of values, whatever their type."""

from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrec_ext.config.conditions import Condition
from torchrec_ext.config.features import CategoricalFeature
from torchrec_ext.data import parsing
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.encoders import Buckets, Categories
from torchrec_ext.errors import UserError


def to_canonical(values, data_type=None, version=parsing.VERSION):
    return parsing.to_text(pa.array(values, data_type), version).to_pylist()


@given(st.integers(-(2**53) + 1, 2**53 - 1))
def test_integer_has_one_canonical_form(number):
    for value in number, float(number), f" {number}", f"{number}.000", Decimal(f"{number}.00"):
        assert to_canonical([value]) == [str(number)]
    assert to_canonical([Decimal(number)], pa.decimal128(38, 10)) == [str(number)]


@given(st.decimals(-999, 999, places=3))
def test_fraction_has_one_canonical_form(number):
    narrow = np.float32(number)
    forms = [to_canonical([value]) for value in (number, float(number), narrow, float(narrow))]
    assert forms == [[f"{float(number) + 0:g}"]] * 4


@given(st.binary(max_size=20).filter(lambda value: value.strip() == value) | st.uuids())
def test_binary_ids_round_trip_and_equal_their_uuid(value):
    if isinstance(value, UUID):
        assert to_canonical([value]) == to_canonical([value.bytes]) == [str(value)]
        value = value.bytes
    text = parsing.to_text(pa.array([value]))
    assert parsing.from_text(text, pa.binary()).to_pylist() == [value or None]


def test_booleans_null_markers_and_dates():
    assert to_canonical([True, False]) == to_canonical(["TRUE", "false"]) == ["1", "0"]
    assert set(to_canonical([None, " ", "NULL", "\\N", "NaN", "<NA>"])) == {""}
    assert to_canonical(["NA", "None", "007", "1.10"]) == ["NA", "None", "007", "1.10"]
    for value in date(2024, 1, 2), datetime(2024, 1, 2), datetime(2024, 1, 2, tzinfo=UTC):
        assert to_canonical([value]) == ["2024-01-02"]
    for unit in "ms", "ns":
        time = datetime(2024, 1, 2, 3, 4, 10, 500_000)
        assert to_canonical([time], pa.timestamp(unit)) == ["2024-01-02 03:04:10.5"]


def test_version_1_forms_are_unchanged():
    # Vocabularies and hashed IDs of existing models depend on these.
    assert to_canonical(["True", "NULL", "2.0", "2.00"], version=1) == ["true", "NULL", "2", "2.00"]
    assert to_canonical([Decimal(2)], pa.decimal128(9, 3), version=1) == ["2.000"]
    assert to_canonical([float(np.float32(0.1))], version=1) == ["0.10000000149011612"]


@pytest.mark.parametrize(
    ("vocabulary", "values", "version"),
    [
        (["yes", "no"], [True, False], 2),
        (["1", "0"], ["t", "F"], 2),
        (["0.10", "1e-07"], [0.1, 1e-7], 2),
        (["0.10", "-0.5"], [".1", "-.50"], 2),
        (["0.1", "2.0"], ["+0.1", "2."], 2),
        (["0.1", "2.5"], ["0.10000000149011612", "2.50"], 2),
        (["true", "false"], [1, 0], 1),
        (["2.000", "3.000"], [2, 3], 1),
    ],
)
def test_vocabulary_matches_equivalent_numbers_and_booleans(vocabulary, values, version):
    encoder = Categories.fit(CategoricalFeature(), pa.array(vocabulary), np.ones(2), False, version)
    expected = encoder.encode(pa.array(vocabulary)).values
    assert encoder.encode(pa.array(values)).values.tolist() == expected.tolist()
    assert sorted(expected) == [2, 3]


def test_vocabulary_keeps_distinct_text_distinct():
    values = pa.array(["1.1", "1.10", "007", "F", "M"])
    encoder = Categories.fit(CategoricalFeature(), values, np.ones(5), False)
    assert sorted(encoder.encode(values).values) == [2, 3, 4, 5, 6]
    assert encoder.encode(pa.array(["7", "0", "f"])).values.tolist() == [1, 1, 1]


@pytest.mark.parametrize("bound", [0.1, 0.7])
def test_bounds_include_their_own_value_at_any_precision(bound):
    for value in bound, np.float32(bound), float(np.float32(bound)):
        values = pa.array([value])
        condition = Condition(column="x", at_least=bound, at_most=bound)
        assert evaluate_condition(condition, values).all()
        assert Buckets.from_boundaries([bound]).encode(parsing.to_numbers(values)).values == [3]


def test_decimal_commas():
    numbers = parsing.to_numbers(pa.array(["1,5", "1.234,5", "0.25", None]), decimal=",")
    np.testing.assert_array_equal(numbers, [1.5, 1234.5, 0.25, np.nan])
    with pytest.raises(UserError, match=r"'1,5' is not a number .* set decimal"):
        parsing.to_numbers(pa.array(["2", "1,5"]))


@pytest.mark.parametrize(
    "value", ["7.12346E+18", "1,2E+11", "1152921504606846976.0", 2.0**60, np.float32(2**24)]
)
def test_rounded_id_is_rejected(value):
    with pytest.raises(UserError, match="lost precision"):
        parsing.validate_ids(pa.array([value]))


@pytest.mark.parametrize("scale", [2, 7, 10, 18])
def test_formatted_decimal_zero_is_zero(scale):
    text = str(Decimal(0).scaleb(-scale))
    assert to_canonical([text, "10E-10", "0E-10a"]) == ["0", "10E-10", "0E-10a"]
    assert to_canonical([text], version=1) == [text]


def test_exact_ids_are_accepted():
    for values in ["1e5432", "1e+05", "7.0", None], [2.0**52, None], [2**63 - 1]:
        parsing.validate_ids(pa.array(values))


def test_placeholder_user_ids_are_rejected_in_any_letter_case():
    parsing.validate_user_ids(pa.array(["nancy", "anna", "7", None]), "user")
    for value in "Null", "NAN", "NONE", "n/a", "Undefined":
        with pytest.raises(UserError, match=f"'{value}' denotes a missing value"):
            parsing.validate_user_ids(pa.array(["7", value]), "user")


@given(st.lists(st.text("09af-", max_size=4) | st.sampled_from(["nan", "false", "1.0", "a ", "é"])))
def test_text_is_independent_of_whether_its_column_is_hexadecimal(values):
    expected = parsing.to_text(pa.array([*values, "other"])).to_pylist()[:-1]
    assert [parsing.to_text(pa.array([value]))[0].as_py() for value in values] == expected
