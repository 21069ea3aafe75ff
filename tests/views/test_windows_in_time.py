"""Windows follow a table's dates. The reference is pandas' sort and groupby."""

import numpy as np
import pandas as pd
import pytest
from support import DEVICES

import shardload
from shardload import DataLoader, UsageError

pytestmark = pytest.mark.filterwarnings("error::shardload.ShardloadWarning")


def sales(days=range(12), shops=2, items=1):
    keys = pd.MultiIndex.from_product([days, range(shops), range(items)]).to_frame(index=False)
    keys.columns = ["n", "shop", "item"]
    day = pd.Timestamp("2024-01-25") + pd.to_timedelta(keys.n, "D")
    label = (keys.n + 100 * keys.shop + 1000 * keys["item"]) + 0.5
    return keys.drop(columns="n").assign(day=day, month=day.dt.month, date=day.dt.day, label=label)


def stored(frame, folder, **options):
    frame = frame.reset_index(drop=True)
    return shardload.convert(frame, folder / "ds", quiet=True, **options).select("y")


def expected(frame, by, size):
    groups = [group for _, group in frame.groupby(by, sort=False)] if by else [frame]
    series = [group.sort_values("day").label.tolist() for group in groups]
    return [rows[n : n + size] for rows in series for n in range(len(rows) - size + 1)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["oldest first", "newest first", "shuffled"])
@pytest.mark.parametrize("by", [None, ["shop"], ["shop", "item"]])
def test_each_series_is_in_the_order_of_its_dates(tmp_path, order, by, device):
    frame = sales(shops=2 if by else 1, items=len(by or [0]))
    shuffled = frame.sample(frac=1, random_state=0)
    frame = {"oldest first": frame, "newest first": frame[::-1], "shuffled": shuffled}[order]
    ds, windows = stored(frame, tmp_path), expected(frame, by, 4)
    arrays = frame.groupby(by).ngroup().to_numpy() if by else None
    for options in (
        {"by": by},
        {"by": arrays, "time": "day"},
        {"by": by, "time": ["month", "date"]},
    ):
        loader = DataLoader(ds.windows(3, 1, **options), 99, device=device)
        for (past, future), *_ in (list(loader) for _ in range(3)):  # each route in turn
            assert np.c_[past.cpu(), future.cpu()].tolist() == windows


def test_repeated_dates_are_refused_and_each_remedy_works(tmp_path):
    ds = stored(frame := sales()[::-1], tmp_path)
    with pytest.raises(UsageError, match=r"'day' has 2024-01-25.* by=.* time='day'"):
        ds.windows(2)
    assert ds.windows(2, by="shop")[:][0].tolist() == expected(frame, "shop", 2)
    assert ds.windows(3, time="day")[0][0].tolist() == [100.5, 0.5, 101.5]
    assert ds.windows(2, time=None)[0][0].tolist() == [111.5, 11.5]


@pytest.mark.parametrize("name, form", [("Time", "{}.00.00"), ("time", "{:02}:30"), ("hr", "{}")])
def test_the_time_of_day_orders_the_rows_of_one_date(tmp_path, name, form):
    rows = [f"2024-01-0{1 + n // 24},{form.format(n % 24)},{n}.5" for n in range(72)]
    (table := tmp_path / "t.csv").write_text("\n".join([f"day,{name},label", *rows[::-1]]))
    windows = shardload.convert(table, quiet=True).select("y").windows(2)
    assert windows[:][0].tolist() == [[n + 0.5, n + 1.5] for n in range(71)]


def test_a_duration_named_time_does_not_hide_several_series(tmp_path):
    frame = sales()
    with pytest.raises(UsageError, match="more than once"):
        stored(frame.assign(time=np.arange(len(frame)) / 4), tmp_path).windows(2)


def test_of_several_date_columns_the_rows_must_follow_one(tmp_path):
    frame = sales(shops=1).assign(paid=pd.Timestamp("2020-01-01"))
    assert stored(frame, tmp_path).windows(2)[0][0].tolist() == [0.5, 1.5]
    ds = stored(frame[::-1], tmp_path)
    with pytest.raises(UsageError, match=r"none of the date columns .*day.*paid.* time="):
        ds.windows(2)
    assert ds.windows(2, time="day")[0][0].tolist() == [0.5, 1.5]


def test_times_that_give_no_order_are_refused(tmp_path):
    frame = sales(shops=1).assign(name=["Jan", "Feb"] * 6)
    frame.loc[3, "day"] = pd.NaT
    ds = stored(frame, tmp_path)
    for time, cause in [("auto", "no time for 1 row"), ("name", "holds text"), (3, "time is 3")]:
        with pytest.raises(UsageError, match=cause):
            ds.windows(2, time=time)
    assert ds.subset(~np.isnat(ds.column("day"))).windows(2)[2][0].tolist() == [2.5, 4.5]


@pytest.mark.parametrize("later", [True, False])
def test_a_state_outlasts_an_append_only_of_later_rows(tmp_path, later):
    def loader(days):
        ds = stored(sales(days)[::-1], tmp_path, append=True)
        return DataLoader(ds.windows(3, stride=2, by="shop"), 2, True, seed=0, device="cpu")

    next(batches := iter(before := loader(range(10, 30))))
    state, after = before.state_dict(), loader(range(30, 35) if later else range(5))
    if not later:
        with pytest.raises(UsageError, match="other data"):
            after.load_state_dict(state)
        return
    after.load_state_dict(state)
    assert [x.tolist() for (x,) in after] == [x.tolist() for (x,) in batches]


def test_only_rows_that_moved_change_what_a_state_is_of(tmp_path):
    for frame, same in ((sales(shops=1), True), (sales(shops=1)[::-1], False)):
        ds = stored(frame, tmp_path)
        states = [DataLoader(ds.windows(2, time=t), 2).state_dict()["data"] for t in ("auto", None)]
        assert (states[0] == states[1]) == same


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%Y-%m",
        "%b %Y",
        "%m/%Y",
        "%YM%m",
        "%Y%m%d",
        "%G-W%V",
        "%GW%V%u",
        "%Y-w%U",
        "%Y-%b",
        "%b%Y",
        "%d%b%Y",
    ],
)
@pytest.mark.parametrize("shops", [1, 3])  # as text, and as categories
def test_dates_that_are_stored_as_text_order_the_rows(tmp_path, form, shops):
    frame = sales(range(0, 1240, 31), shops).drop(columns="date")[::-1]
    ds = stored(frame.assign(day=frame.day.dt.strftime(form)), tmp_path)
    for options in ({}, {"time": "day"}):
        assert ds.windows(3, by="shop", **options)[:][0].tolist() == expected(frame, "shop", 3)
    if shops > 1:
        with pytest.raises(UsageError, match="more than once"):
            ds.windows(3)


def test_text_with_the_day_or_the_month_first_is_refused_and_the_remedy_works(tmp_path):
    frame = pd.DataFrame({"day": ["02/01/2024", "01/02/2024"], "label": [0.5, 1.5]})
    with pytest.raises(UsageError, match=r"type=\{'day': .date.\} and date_order"):
        stored(frame, tmp_path).windows(2)
    ds = stored(frame, tmp_path, type={"day": "date"}, date_order="mdy")
    assert ds.windows(2)[0][0].tolist() == [1.5, 0.5]


@pytest.mark.parametrize(
    "name, first", [("Date", 20151201), ("timestamp", 10**12), ("year", 1990), ("open_time", 10**9)]
)
def test_numbers_named_as_dates_must_not_fall(tmp_path, name, first):
    frame = pd.DataFrame({name: first + np.arange(3), "label": [0.5, 1.5, 2.5]})
    assert stored(frame, tmp_path).windows(3)[0][0].tolist() == [0.5, 1.5, 2.5]
    ds = stored(frame[::-1], tmp_path)
    with pytest.raises(UsageError, match=f"time='{name}'"):
        ds.windows(3)
    assert ds.windows(3, time=name)[0][0].tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize("form", ["{0}Q{1}", "Q{1} {0}", "{1}Q{0}", "{0}-W{1}"])
def test_quarters_and_weeks_order_the_rows(tmp_path, form):
    periods = [form.format(2020 + n // 4, 1 + n % 4) for n in range(12)]
    frame = pd.DataFrame({"when": periods, "label": np.arange(12) + 0.5})
    assert stored(frame[::-1], tmp_path).windows(12)[0][0].tolist() == frame.label.tolist()
    with pytest.raises(UsageError, match=f"has {periods[0]} more than once"):
        stored(pd.concat([frame, frame]), tmp_path).windows(2)


@pytest.mark.parametrize(
    ("form", "first", "step"),
    [
        ("%b-%y", "2015-01", "MS"),
        ("%b-%y", "1998-01", "QS"),
        ("%b-%y", "1955-01", "YS"),
        ("%y-%b", "2001-01", "MS"),
        ("%b %d", "2015-12-20", "D"),
        ("%d-%b", "2015-01-01", "30D"),
        ("%m/%d/%y", "1962-01-02", "200D"),
    ],
)
def test_dates_without_their_year_or_century_must_not_fall(tmp_path, form, first, step):
    dates = pd.date_range(first, periods=30, freq=step).strftime(form)
    frame = pd.DataFrame({"when": dates, "label": np.arange(30) + 0.5})
    assert stored(frame, tmp_path).windows(30)[0][0].tolist() == frame.label.tolist()
    shops = pd.concat([frame.assign(shop="a"), frame.assign(shop="b")])
    for rows in (shops, shops.sort_values("label")):
        assert len(stored(rows, tmp_path).windows(30, by="shop")) == 2
    for rows in (frame.sample(frac=1, random_state=0), frame[::-1]):
        with pytest.raises(UsageError, match=r"without their year.*with_fields"):
            (ds := stored(rows, tmp_path)).windows(30)
    if first in ("2015-01", "1998-01"):
        ds = ds.with_fields(time=pd.to_datetime(ds.column("when"), format="%b-%y").to_numpy())
        assert ds.windows(30)[0][0].tolist() == frame.label.tolist()


def test_a_clock_of_twelve_hours(tmp_path):
    clock = ["01:00 PM", "12:30 PM", "11:00 AM", "12:10 AM"]
    frame = pd.DataFrame({"day": pd.Timestamp(0), "Time": clock, "label": [3.5, 2.5, 1.5, 0.5]})
    assert stored(frame, tmp_path).windows(4)[0][0].tolist() == [0.5, 1.5, 2.5, 3.5]


DAYS = pd.date_range("2020-01-20", periods=30)


@pytest.mark.parametrize(
    "columns",
    [
        {"date": DAYS.strftime("%Y%m%d").astype(int), "period": DAYS.strftime("%Y-%m")},
        {"season": "2010-11", "firmware": "2023.1.4"},
        {"date": pd.date_range("1962-01-02", periods=30, freq="200D").strftime("%m/%d/%y")},
        {"year": 1949 + np.arange(30) // 12, "month": np.resize([*"JFMAmjJaSOND"], 30)},
        {"date": DAYS.day, "time": 2000 - np.arange(30)},
    ],
)
def test_rows_in_order_stay_so_beside_what_only_looks_like_their_time(tmp_path, columns):
    frame = pd.DataFrame(columns | {"label": np.arange(30) + 0.5})
    assert stored(frame, tmp_path).windows(30)[0][0].tolist() == frame.label.tolist()


def test_a_year_with_its_month_and_day_or_with_several_series(tmp_path):
    frame = pd.DataFrame({"Year": DAYS.year, "Month": DAYS.month, "Day": DAYS.day})
    ds = stored(frame.assign(label=np.arange(30) + 0.5)[::-1], tmp_path)
    with pytest.raises(UsageError, match=r"time=\['Year', 'Month', 'Day'\]"):
        ds.windows(2)
    assert ds.windows(2, time=["Year", "Month", "Day"])[0][0].tolist() == [0.5, 1.5]
    frame = pd.DataFrame({"year": [1990, 1990, 1991, 1991], "land": [*"abab"]})
    ds = stored(frame.assign(label=np.arange(4) + 0.5), tmp_path)
    with pytest.raises(UsageError, match="by="):
        ds.windows(2)
    assert ds.windows(2, by="land")[0][0].tolist() == [0.5, 2.5]


TEN_WEEKS = pd.date_range("2020-01-06", periods=70)
SUMMERS = pd.date_range("2019-06-01", periods=35).append(pd.date_range("2020-06-01", periods=35))


@pytest.mark.parametrize(
    "columns",
    [
        {"week": TEN_WEEKS.strftime("%G-W%V"), "weekday": TEN_WEEKS.day_of_week},
        {"month": TEN_WEEKS.strftime("%Y-%b"), "day": TEN_WEEKS.day},
        {
            "quarter": [f"Q{n // 3 % 4 + 1} {2015 + n // 12}" for n in range(70)],
            "month": np.arange(70) % 12,
        },
        {"month": TEN_WEEKS.strftime("%b-%y")},
        {"cohort": np.random.default_rng(0).choice(["Jan-20", "Mar-20"], 70)},
        {"when": [None, *pd.date_range("2015", periods=69, freq="MS").strftime("%b-%y")]},
        {"when": SUMMERS.strftime("%d-%b")},
    ],
)
def test_rows_in_order_are_taken_beside_coarse_labels(tmp_path, columns):
    frame = pd.DataFrame({**columns, "label": np.arange(70) + 0.5})
    assert stored(frame, tmp_path).select("label").windows(70)[0][0].ravel().tolist() == [
        *frame.label
    ]


def test_a_date_orders_the_rows_beside_its_week_and_shops_are_still_told(tmp_path):
    weeks = {
        "week": TEN_WEEKS.strftime("%G-W%V"),
        "day": TEN_WEEKS.day_of_week,
        "label": np.arange(70) + 0.5,
    }
    frame = pd.DataFrame({"when": TEN_WEEKS.strftime("%d%b%Y"), **weeks})
    found = stored(frame[::-1], tmp_path).select("label").windows(70)[0][0]
    assert found.ravel().tolist() == [*frame.label]
    with pytest.raises(UsageError, match="more than once in a series"):
        stored(pd.DataFrame(weeks).loc[np.arange(140) // 2], tmp_path).windows(2)


def test_a_date_that_never_repeats_is_not_taken_for_the_finer_of_two(tmp_path):
    entered = TEN_WEEKS[np.random.default_rng(0).permutation(70)].strftime("%d%b%Y")
    frame = pd.DataFrame({"week": TEN_WEEKS.strftime("%G-W%V"), "entered": entered, "label": 0.5})
    with pytest.raises(UsageError, match="follow none of the date columns"):
        stored(frame, tmp_path).windows(3)


@pytest.mark.parametrize("form", [None, "%Y-%m"])
@pytest.mark.parametrize("age", ["month", "week"])
def test_cohorts_by_their_age_are_several_series(tmp_path, form, age):
    starts = pd.date_range("2020-01", periods=6, freq="MS").repeat(12)
    cohorts = starts.strftime(form) if form else starts
    frame = pd.DataFrame({"cohort": cohorts, age: np.arange(72) % 12, "label": 0.5})
    with pytest.raises(UsageError, match="more than once in a series"):
        stored(frame, tmp_path).windows(3)
