"""Time `neurofold check` against importing pandas and reading the same synthetic files.

Usage: table_loading.py [SCALE]. The large tables have SCALE (default 10) times as many rows.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import COMMAND, create_temporary_directory, report_ratio, time_command

N_ROWS, N_COLUMNS = 16_000, 400
VISITS = ["bl", "m06", "m12", "m18", "m24", "m36", "m48", "m60"]
PEER_SCRIPT = "import sys, pandas; [pandas.read_csv(p, low_memory=False) for p in sys.argv[1:]]"


def write_tables(
    directory: Path, label_columns: dict, scan_columns: dict, feature_names: list[str]
) -> None:
    """Write labels.csv, and scans.csv with its rows shuffled and 1% of its values missing."""
    rng = np.random.default_rng(0)
    n_rows = len(label_columns["DX"])
    order = rng.permutation(n_rows)
    clinical = {"AGE": rng.normal(74, 7, n_rows).round(1), "MMSE": rng.integers(18, 31, n_rows)}
    pd.DataFrame(label_columns | clinical).to_csv(directory / "labels.csv", index=False)
    scans = {name: np.asarray(values)[order] for name, values in scan_columns.items()}
    for name in feature_names:
        values = rng.normal(2.5, 0.2, n_rows).round(3)
        scans[name] = pa.array(values, mask=rng.random(n_rows) < 0.01)
    pyarrow.csv.write_csv(pa.table(scans), directory / "scans.csv")


def write_adni_tables(directory: Path, n_rows: int, n_columns: int) -> None:
    subjects, visits = np.divmod(np.arange(n_rows), len(VISITS))
    keys = {"RID": subjects + 1, "VISCODE": np.array(VISITS)[visits]}
    diagnoses = np.array(["CN", "Dementia"])[subjects % 2]
    codes = [f"ST{n}{suffix}" for n in range(11, 131) for suffix in ("CV", "SV", "TA", "SA")]
    label_columns = keys | {"DX": diagnoses, "DX_bl": diagnoses}
    scan_columns = keys | {"IMAGEUID": np.arange(n_rows), "OVERALLQC": ["Pass"] * n_rows}
    write_tables(directory, label_columns, scan_columns, codes[:n_columns])


def write_plain_tables(directory: Path, n_rows: int, n_columns: int) -> None:
    """Write tables of which a study uses every row and every column."""
    ids = {"id": [f"S{index}" for index in range(n_rows)]}
    labels = {"DX": np.array(["CN", "AD"])[np.arange(n_rows) % 2]}
    write_tables(directory, ids | labels, ids, [f"m{index}" for index in range(n_columns)])


WRITERS = {"adni": write_adni_tables, "plain": write_plain_tables}


def benchmark_layout(layout: str, n_rows: int, n_columns: int, n_runs: int) -> float:
    """Print the ratio to pandas, and return the minimum wall time of `check` in seconds."""
    with create_temporary_directory() as directory:
        WRITERS[layout](directory, n_rows, n_columns)
        # No embedding: the planner rejects one that needs all distances at the larger size.
        (directory / "study.yaml").write_text(
            "data: {tables: [labels.csv, scans.csv], label: DX}\nspace: {embeddings: {none: {}}}\n"
        )
        commands = (
            [COMMAND, "check", "study.yaml"],
            [sys.executable, "-c", PEER_SCRIPT, "labels.csv", "scans.csv"],
        )
        times = [
            [time_command(command, directory)[0] for command in commands] for _ in range(n_runs)
        ]
    seconds, peer_seconds = np.min(times, axis=0)
    print(f"{layout}, {n_rows:,} × {n_columns:,}: {seconds:.2f} s, pandas {peer_seconds:.2f} s")
    report_ratio("check against pandas", seconds / peer_seconds, 3, at_most=True)
    return seconds


if __name__ == "__main__":
    scale = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    for layout in WRITERS:
        seconds = benchmark_layout(layout, N_ROWS, N_COLUMNS, n_runs=3)
        if scale > 1:
            growth = benchmark_layout(layout, scale * N_ROWS, N_COLUMNS, n_runs=1) / seconds
            report_ratio(f"{scale} times the rows", growth, scale, at_most=True)
    benchmark_layout("plain", 200, 50_000, n_runs=1)
