"""The settings of sparse tables. Paddle silently drops keys that it does not know, so they are checked here."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import distcore

Reader = Callable[[Any], Any]
#: The keys under here hold one value for each of ``num`` entries.
SAVE = "accessor.table_accessor_save_param"
#: The ``weight_bounds`` of a rule that clamps no weight.
NO_BOUNDS = [-1e30, 1e30]
# A table has the name of its embedding, which is like "embedding_0.w_0" where the model gives none.
_TABLE_AND_KEY = re.compile(r"([^.]+(?:\.w_\d+)?)\.(.+)", re.DOTALL)


def _count(minimum: int) -> Reader:
    def read(value: object) -> int:
        number = distcore.as_integer(value)
        if not minimum <= number < 2**31:
            raise ValueError(f"expected a whole number from {minimum} to {2**31 - 1}, got {number}")
        return number

    return read


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text")
    return value


def _one_of(*names: str) -> Reader:
    def read(value: object) -> str:
        name = _text(value)
        if name not in names:
            raise ValueError(f"Paddle has no class {name[:60]!r}; it has {', '.join(names)}")
        return name

    return read


def _list_of(read: Reader, allows_one: bool = False) -> Reader:
    def read_all(value: object) -> list[Any]:
        if isinstance(value, list):
            return [read(item) for item in value]
        if not allows_one:
            raise ValueError("expected a list")
        return [read(value)]

    return read_all


def _bounds(value: object) -> list[float]:
    bounds: list[float] = _list_of(distcore.as_number)(value)
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("expected [lowest, highest]")
    return bounds


def _under(prefix: str, keys: Mapping[str, Reader]) -> dict[str, Reader]:
    return {f"{prefix}.{key}": read for key, read in keys.items()}


def _numbers(*keys: str) -> dict[str, Reader]:
    return dict.fromkeys(keys, distcore.as_number)


_RULE = _numbers("learning_rate", "initial_range") | {"weight_bounds": _bounds}
_OPTIMIZER = {
    "name": _one_of(
        "SparseNaiveSGDRule",
        "SparseAdaGradSGDRule",
        "SparseAdaGradV2SGDRule",
        "StdAdaGradSGDRule",
        "SparseAdamSGDRule",
        "SparseSharedAdamSGDRule",
    ),
    **_under("naive", _RULE),
    **_under("adagrad", _RULE | _numbers("initial_g2sum")),
    **_under("adam", _RULE | _numbers("beta1_decay_rate", "beta2_decay_rate", "ada_epsilon")),
}
_CLICKS = {
    **_numbers("nonclk_coeff", "click_coeff", "base_threshold", "delta_threshold", "delta_keep_days"),
    **_numbers("show_click_decay_rate", "delete_threshold", "delete_after_unseen_days"),
    "ssd_unseenday_threshold": _count(0),
    "show_scale": distcore.as_boolean,
    "zero_init": distcore.as_boolean,
    "load_filter_slots": _list_of(distcore.as_number),
    "save_filter_slots": _list_of(distcore.as_number),
}
#: The fields of Paddle's TableParameter message, except the id, name and type, which Paddle assigns itself.
KEYS: dict[str, Reader] = {
    "table_class": _one_of("MemorySparseTable", "MemorySparseGeoTable", "SSDSparseTable"),
    "shard_num": _count(1),
    "sparse_table_cache_file_num": _count(0),
    **_numbers("sparse_table_cache_rate", "shard_merge_rate"),
    **dict.fromkeys(
        ("compress_in_save", "enable_sparse_table_cache", "enable_revert", "use_gpu_graph"), distcore.as_boolean
    ),
    "accessor.accessor_class": _one_of(
        "SparseAccessor", "CtrCommonAccessor", "CtrDoubleAccessor", "CtrDymfAccessor", "CommMergeAccessor"
    ),
    **_under("accessor", dict.fromkeys(("fea_dim", "embedx_dim", "embedx_threshold"), _count(0))),
    **_under("accessor.ctr_accessor_param", _CLICKS),
    **_under("accessor.embed_sgd_param", _OPTIMIZER),
    **_under("accessor.embedx_sgd_param", _OPTIMIZER),
    **_under("accessor.graph_sgd_param", {"nodeid_slot": _count(0), "feature_learning_rate": distcore.as_number}),
    f"{SAVE}.num": _count(0),
    f"{SAVE}.param": _list_of(_count(0), allows_one=True),
    **_under(SAVE, dict.fromkeys(("converter", "deconverter"), _list_of(_text, allows_one=True))),
}


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not null, under its dotted key. Lists stay whole."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def read_tables(section: Mapping[str, Any] | None) -> tuple[dict[str, dict[str, Any]], list[distcore.Finding]]:
    """Each table's valid settings by dotted key, and a finding for each invalid one."""
    tables: dict[str, dict[str, Any]] = {}
    findings = []
    for path, value in flatten(section or {}):
        where = f"paddle.table_parameters.{path}"
        match = _TABLE_AND_KEY.fullmatch(path)
        if not match:
            hint = "write table_parameters: {EMBEDDING_NAME: {shard_num: 10}}"
            findings.append(distcore.Finding.error("invalid-value", where, "expected a table's settings", hint))
        elif match[2] not in KEYS:
            findings.append(
                distcore.Finding.error("unknown-key", where, "no table has this key", _hint_for_unknown_key(match[2]))
            )
        else:
            try:
                tables.setdefault(match[1], {})[match[2]] = KEYS[match[2]](value)
            except ValueError as error:
                findings.append(distcore.Finding.error("invalid-value", where, str(error), f"correct {match[2]}"))
    for name, settings in tables.items():
        findings += _complete_save_entries(name, settings)
    return tables, findings


def table_configs(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Tables' settings under the long keys that ``sparse_table_configs`` takes."""
    return {
        name: {f"table_parameters.{name}.{key}": value for key, value in settings.items()}
        for name, settings in tables.items()
    }


def _hint_for_unknown_key(key: str) -> str:
    """A hint for the first part of ``key`` that is wrong."""
    known = ""
    for part in key.split("."):
        names = {path.removeprefix(known).partition(".")[0] for path in KEYS if path.startswith(known)}
        if not names:
            return f"{known[:-1]} takes one value, not a mapping"
        if part not in names:
            return distcore.did_you_mean(part, names)
        known += f"{part}."
    return f"{key} takes a mapping of keys"


def _complete_save_entries(table: str, settings: dict[str, Any]) -> Iterator[distcore.Finding]:
    """Fill in ``num``, without which Paddle skips the save entries, and check that the lists have that length."""
    lists = {key: value for key, value in settings.items() if key.startswith(SAVE) and isinstance(value, list)}
    if not lists:
        return
    count = settings.setdefault(f"{SAVE}.num", max(map(len, lists.values())))
    for key, values in lists.items():
        if len(values) == 1 and count:
            settings[key] = values[0]  # Paddle gives a single value to every entry
        elif len(values) != count:
            message = f"this has {len(values)} values for {count} entries"
            where = f"paddle.table_parameters.{table}.{key}"
            yield distcore.Finding.error("conflicting-keys", where, message, "give one value, or one for each entry")
