from datetime import datetime
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_ext.data import timestamps
from torchrec_ext.errors import UserError


def to_text_array(values):
    return pa.array(values, pa.large_string())


@settings(max_examples=8)
@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2099, 1, 1)), min_size=1, max_size=20),
    st.sampled_from("T "),
    st.sampled_from(["", "Z", "+05:30", "-11:00"]),
)
def test_rfc_3339_is_parsed_without_duckdb_to_equal_times(times, separator, zone):
    text = to_text_array([time.isoformat(separator) + zone for time in times])
    expected = timestamps._parse_with_duckdb(text, "iso").to_pylist()
    with mock.patch.object(timestamps, "connect", None):
        assert timestamps._parse_text(text, "iso").to_pylist() == expected


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        (["1970-01-02", "1970-02-30"], [24, None]),
        (["1970-01-01T05:00:00+02:00", "1970-01-01T05:00:00", "1970-01-02"], [3, 5, 24]),
        (["1970-01-01T05:00:00", "1970-01-01T05:00:00+02:00"], [5, 3]),
    ],
)
def test_invalid_dates_and_mixed_zones_are_parsed_by_value(text, hours):
    expected = [hour and hour * 3600 * 10**6 for hour in hours]
    assert timestamps._parse_text(to_text_array(text), "iso").to_pylist() == expected


@pytest.mark.parametrize(
    ("value", "expected"), [("13/1/2023 1:00 PM", "day-first"), ("1/13/2023", "month-first")]
)
def test_one_value_outside_the_sample_determines_the_format(value, expected):
    text = [f"{1 + n % 12}/{1 + n // 60}/2023 1:{n % 60:02} PM" for n in range(300)]
    with pytest.raises(UserError, match="ambiguous"):
        timestamps.TimestampParser.detect([to_text_array(text)])
    text.insert(1, value)
    assert timestamps.TimestampParser.detect([to_text_array(text)]).format == expected


def test_parsed_time_is_independent_of_the_first_value():
    text = ["1/2/70", "1.2.1970 5:00", "1-2-70 1:00 PM", "1/2/1970 05:00:00 +02:00", "x"]
    hours = [24, 29, 37, 27, None]
    for start in range(len(text)):
        actual = timestamps._parse_text(to_text_array(text[start:] + text), "month-first")
        assert actual.to_pylist() == [h and h * 3600 * 10**6 for h in hours[start:] + hours]
