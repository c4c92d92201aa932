"""The benchmarks' rows as Markdown tables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tabulate import tabulate

from benchmarks.experts_problem import MODELS
from benchmarks.harness import OURS, PEER, Row

_EXPERT_RATIOS = {
    "DeepGEMM's two GEMMs over our two": ("deep_gemm_alone", "ep_comm_sorted"),
    "DeepGEMM's two GEMMs over our whole call": ("deep_gemm_alone", OURS),
    "MegaMoE over our whole layer on one rank": ("mega_moe", "ep_comm_layer"),
    "FlashInfer's mega-MoE over our whole layer on one rank": ("flashinfer_mega", "ep_comm_layer"),
    "`triton_kernels` over our call": ("triton_kernels", OURS),
    "Humming over our call": ("humming", OURS),
    "Marlin over our call": ("marlin", OURS),
    "vLLM's Triton kernel over our call": ("vllm_triton", OURS),
    "`torch._grouped_mm` over our call": ("grouped_mm", OURS),
    "MXFP4 by MXFP8: our 16-bit path over our call": ("ep_comm_16_bits", OURS),
    "Our call over that with `batch_invariant`": (OURS, "ep_comm_invariant"),
}
_COMPARISONS = {
    "main": "Round trip",
    "gpt_oss": "Round trip, gpt-oss shape",
    "granite": "Round trip, Granite's real routing",
    "one_rank": "Round trip, all tokens to one rank",
    "four_ranks": "Round trip, 4 ranks",
    "two_ranks": "Round trip, 2 ranks",
}


def timed(rows: Iterable[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if "median_us" in row and all(row.get(name) == wanted[name] for name in wanted)]


def peer_us(rows: Iterable[Row], ours: Row) -> float | None:
    """The peer's best time on the same case."""
    case = {name: ours.get(name) for name in ("suite", "model", "transport", "format", "tokens", "ranks")}
    return min((row["median_us"] for row in timed(rows, implementation=PEER, **case)), default=None)


def floor_us(rows: Iterable[Row], ours: Row) -> float | None:
    """Two empty launches, or the fewest bytes at copy speed. Between GPUs the link sets the floor, which is unknown."""
    limits = timed(rows, suite="limits")
    if not limits or not ours["virtual"]:
        return None
    return max(limits[0]["median_us"], ours["least_memory_bytes"] / limits[0]["copy_bytes_per_us"])


def _us(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"


def _against(ours: float, peer: float | None) -> Row:
    """A loss is in bold."""
    ratio = "" if not peer else f"{peer / ours:.2f}×" if peer >= ours else f"**{peer / ours:.2f}×**"
    return {"ours, µs": _us(ours), "peer, µs": _us(peer), "peer / ours": ratio}


def _case(row: Row) -> Row:
    return {"transport": row["transport"], "format": row["format"], "tokens": row["tokens"]}


def _comparison(rows: Sequence[Row], suite: str) -> Iterator[Row]:
    for row in timed(rows, suite=suite, implementation=OURS):
        floor = floor_us(rows, row)
        limit = {"floor, µs": _us(floor), "ours / floor": f"{row['median_us'] / floor:.2f}×" if floor else ""}
        yield _case(row) | _against(row["median_us"], peer_us(rows, row)) | limit


def _layouts(rows: Sequence[Row], suite: str = "layouts") -> Iterator[Row]:
    """The peer sends bf16, and sorts nothing."""
    for row in timed(rows, suite=suite):
        floor, peer = floor_us(rows, row), peer_us(rows, row | {"suite": "main", "format": "none"})
        case = {name: row[name] for name in ("layout", "tokens", "capacity")}
        limit = {"floor, µs": _us(floor), "ours / floor": f"{row['median_us'] / floor:.2f}×" if floor else ""}
        yield case | _against(row["median_us"], peer) | limit


def _capacity(rows: Sequence[Row]) -> Iterator[Row]:
    for large in timed(rows, suite="capacity", capacity=8192):
        for small in timed(rows, suite="capacity", capacity=16, **_case(large)):
            ratio = large["median_us"] / small["median_us"]
            times = {"capacity 16, µs": _us(small["median_us"]), "capacity 8192, µs": _us(large["median_us"])}
            yield _case(large) | times | {"ratio": f"{ratio:.2f}×"}


def _linearity(rows: Sequence[Row]) -> Iterator[Row]:
    for row in timed(rows, suite="linearity"):
        first = timed(rows, suite="linearity", transport=row["transport"], format=row["format"])[0]
        each = row["median_us"] / row["tokens"]
        yield _case(row) | {
            "hidden": row["shape"][0],
            "µs": _us(row["median_us"]),
            "ns a token": f"{1000 * each:.0f}",
            "against the shortest": f"{each * first['tokens'] / first['median_us']:.2f}×",
        }


def _wire(rows: Sequence[Row]) -> Iterator[Row]:
    ours = timed(rows, suite="main", implementation=OURS)
    for row in ours:
        if row["tokens"] == max(other["tokens"] for other in ours) and row["least_wire_bytes"]:
            tokens = row["ranks"] * row["tokens"]
            yield _case(row) | {
                "bytes a token": f"{row['wire_bytes'] / tokens:,.0f}",
                "values and scales alone": f"{row['least_wire_bytes'] / tokens:,.0f}",
                "ratio": f"{row['wire_bytes'] / row['least_wire_bytes']:.3f}×",
            }


def _host(rows: Sequence[Row]) -> Iterator[Row]:
    for row in timed(rows, suite="host"):
        yield _case(row) | {"host, µs": _us(row["host_us"])}


def _quantizer(rows: Sequence[Row]) -> Iterator[Row]:
    for row in timed(rows, suite="quantizer"):
        yield {
            "format": row["format"],
            "rows": row["tokens"],
            "µs": _us(row["median_us"]),
            "TB/s": f"{row['bytes'] / row['median_us'] / 1e6:.2f}",
            "of a copy": f"{row['of_copy']:.0%}",
        }


def _expert_cases(rows: Sequence[Row]) -> dict[tuple[str, str, str], dict[int, dict[str, float]]]:
    """By routing, format and model, then by token count: each contender's time. Held-out models come last."""
    cases: dict[tuple[str, str, str], dict[int, dict[str, float]]] = {}
    for row in sorted((row for row in rows if "contender" in row and "us" in row), key=lambda row: row["held_out"]):
        model = row["model"] + "\\*" * row["held_out"]
        times = cases.setdefault((row["routing"], row["format"], model), {}).setdefault(row["tokens"], {})
        times |= {row["contender"]: row["us"], "limit": row["limit_us"]}
    return cases


def _expert_times(rows: Sequence[Row]) -> Iterator[Row]:
    for (routing, format, model), by_tokens in sorted(_expert_cases(rows).items(), key=lambda case: case[0][1]):
        ours = {count: times for count, times in by_tokens.items() if OURS in times}
        if routing == "uniform" and ours:
            cells = {str(n): f"{_us(times[OURS])} ({times[OURS] / times['limit']:.2f}×)" for n, times in ours.items()}
            yield {"format": format, "model": model} | cells


def _expert_ratios(theirs: str, ours: str, rows: Sequence[Row]) -> Iterator[Row]:
    """A row for each model, and a column for each token count."""
    cases = sorted(_expert_cases(rows).items(), key=lambda case: (case[0][0] != "uniform", case[0][1]))
    for (routing, format, model), by_tokens in cases:
        both = {count: times for count, times in by_tokens.items() if {theirs, ours} <= times.keys()}
        cells = {str(n): _against(times[ours], times[theirs])["peer / ours"] for n, times in both.items()}
        if cells:
            yield {"routing": routing, "format": format, "model": model} | cells


def _layer_limit_us(rows: Sequence[Row], ours: Row) -> float | None:
    """Virtual ranks put all the experts' work on one GPU, and the experts benchmark has the limit of that."""
    for row in rows if ours["virtual"] else ():
        case = row.get("format") == ours["format"] and row.get("tokens") == ours["ranks"] * ours["tokens"]
        if case and "limit_us" in row and row["model"].startswith(ours["model"]):
            model = MODELS[row["model"]]
            return row["limit_us"] * model.experts / model.local_experts
    return None


def _layer(rows: Sequence[Row]) -> Iterator[Row]:
    for row in timed(rows, suite="layer", implementation=OURS):
        case = {"model": row["model"], "weights": row["format"], "tokens": row["tokens"]}
        limit_us = _layer_limit_us(rows, row)
        limit = {"ours / the experts' limit": f"{row['median_us'] / limit_us:.2f}×" if limit_us else ""}
        yield case | _against(row["median_us"], peer_us(rows, row)) | limit


_OTHERS: dict[str, Callable[[Sequence[Row]], Iterator[Row]]] = {
    "Sorted and masked round trips in `fp8_block_column_major`, beside FlashInfer's bf16": _layouts,
    "The same with a return by pick": lambda rows: _layouts(rows, "by_pick"),
    "A small step at a large capacity": _capacity,
    "Long batches": _linearity,
    "Bytes between ranks, both ways, counted from the row layout": _wire,
    "Host time of an eager prepare and finalize": _host,
    "The standalone quantizer": _quantizer,
    "Our experts' call by tokens, in µs and over the hardware's limit": _expert_times,
    **{title: functools.partial(_expert_ratios, *pair) for title, pair in _EXPERT_RATIOS.items()},
    "The whole layer": _layer,
}


def versions_line(rows: Iterable[Row]) -> Iterator[str]:
    """The releases that the rows were measured with, if they say."""
    releases = dict.fromkeys(f"{name} {version}" for row in rows for name, version in row.get("versions", {}).items())
    if releases:
        yield f"Versions: {', '.join(releases)}."


def _hardware(rows: Sequence[Row]) -> Iterator[str]:
    if gpus := sorted({row["gpu"] for row in rows if "gpu" in row}):
        yield f"Measured on {', '.join(gpus)}. Token counts are per rank, and losses are in bold."
    yield from versions_line(rows)
    if any(row.get("held_out") for row in rows):
        yield "Models marked \\* were held out of all tuning."
    if any(row.get("virtual") and row["ranks"] > 1 for row in rows):
        yield "Virtual ranks share one GPU, so their times measure its memory and launch cost, not NVLink."
    for limits in timed(rows, suite="limits")[:1]:
        speed, launches = limits["copy_bytes_per_us"] / 1e6, limits["median_us"]
        yield f"A large copy moves {speed:.2f} TB/s, and two empty launches take {launches:.1f} µs."


def _unmeasured(rows: Sequence[Row]) -> list[str]:
    """One line for each cause, naming all that it affected."""
    names: dict[str, dict[str, None]] = {}
    for row in rows:
        for outcome in {"skipped", "failed", "failed_variant"} & row.keys():
            fields = ("contender", "implementation", "suite", "model", "transport", "format", "variant")
            name = " ".join(row[field] for field in fields if field in row)
            names.setdefault(f"{outcome.replace('_', ' ')}, {' '.join(row[outcome].split())}", {})[name] = None
    return [f"- {'; '.join(affected)}: {cause}" for cause, affected in names.items()]


def markdown(rows: Sequence[Row]) -> str:
    """A table for each suite that has rows."""
    tables = {}
    for suite, title in _COMPARISONS.items():
        for row in timed(rows, suite=suite)[:1]:
            hidden, experts, top_k = row["shape"]
            title += f" ({row['ranks']} ranks, hidden {hidden}, top-{top_k} of {experts})"
            tables[title] = list(_comparison(rows, suite))
    tables |= {title: list(make(rows)) for title, make in _OTHERS.items()}
    parts = [" ".join(_hardware(rows))]
    for title, table in tables.items():
        if table:
            parts += [f"## {title}", tabulate(table, "keys", "github", disable_numparse=True)]
    if unmeasured := _unmeasured(rows):
        parts += ["## Not measured", "\n".join(unmeasured)]
    return "\n\n".join(parts)
