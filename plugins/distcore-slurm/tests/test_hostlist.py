import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import distcore
from distcore_slurm import expand_hostlist
from distcore_slurm.hostlist import task_counts


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("", ""),
        ("node01", "node01"),
        ("n[1-3,07-09]", "n1 n2 n3 n07 n08 n09"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("n[1-003],m[01-3]", "n1 n2 n3 m01 m02 m03"),
        ("n[3,1,2],n1", "n3 n1 n2 n1"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("n[1-2]x[3-4]y[5-6]", "n1x3y5 n1x3y6 n2x3y5 n2x3y6 n1x4y5 n1x4y6 n2x4y5 n2x4y6"),
        ("a b,,c\n", "a b c"),
        ("[1-2],10.0.0.[1-2]", "1 2 10.0.0.1 10.0.0.2"),
        ("gpu-st-p4d-24xl-[9-10],cpu-1-2", "gpu-st-p4d-24xl-9 gpu-st-p4d-24xl-10 cpu-1-2"),
        ("a[1-2]-ib,gpu-[1,3].x.org", "a1-ib a2-ib gpu-1.x.org gpu-3.x.org"),
    ],
)
def test_expands(hostlist, hosts):
    assert expand_hostlist(hostlist) == hosts.split()


@pytest.mark.parametrize(
    "hostlist", ["n[3-1]", "n[]", "n[1,]", "n[a-b]", "n[1,[2-3]]", "n[1-2", "n1]", "n[-1]", "n[²]"]
)
def test_refuses_a_malformed_list(hostlist):
    with pytest.raises(distcore.DetectionError, match="cannot read the hostlist"):
        expand_hostlist(hostlist)


BOMBS = {
    "one range": "n[0-999999999999999999]",
    "a product": "n" + "[0-99]" * 50,
    "a sum": "n[1-60000]," * 10_000,
    "one bracket": "n[" + "1-60000," * 10_000 + "1]",
    "a long name": "n" * 100_000 + "[1-60000]",
    "many brackets": "[1]" * 40_000,
    "open brackets": "[" * 100_000,
    "a long number": f"n[{'9' * 100_000}]",
}


@pytest.mark.parametrize("hostlist", BOMBS.values(), ids=BOMBS)
def test_refuses_a_bomb_before_spelling_a_name(hostlist, monkeypatch):
    monkeypatch.setattr("distcore_slurm.hostlist._expand", lambda parts: pytest.fail("it began to expand"))
    with pytest.raises(distcore.DetectionError) as caught:
        expand_hostlist(hostlist)
    assert len(str(caught.value)) < 250


def test_takes_the_largest_range_that_slurm_does():
    assert expand_hostlist("n[1-65536]")[-1] == "n65536"


@given(st.lists(st.sampled_from([*"[],-019n .", "[1-3]", "99999"]) | st.text(max_size=1), max_size=14).map("".join))
@example("[1]")
def test_any_text_gives_names_or_a_detection_error(text):
    try:
        hosts = expand_hostlist(text)
    except distcore.DetectionError:
        return
    assert all(host and not set(host) & set("[], ") for host in hosts)


def test_task_counts():
    assert task_counts("2(x3),1", "V") == [2, 2, 2, 1]


@pytest.mark.parametrize("text", ["2(x)", "2(x0)", "2,", "-1", "2x3", "1(x999999999)"])
def test_malformed_task_counts_name_their_variable(text):
    with pytest.raises(distcore.DetectionError, match="THE_VARIABLE"):
        task_counts(text, "THE_VARIABLE")
