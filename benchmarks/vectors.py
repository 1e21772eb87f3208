"""Load a generated file of word vectors with raydialog and with gensim, each in its own process.

python benchmarks/vectors.py GENSIMS_PYTHON [--gigabytes 2] [--words 20000]

gensim has no build for Python 3.14, so give the interpreter of an older environment that has it.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTH = 300


def generate(path: Path, size: float) -> int:
    """Write a GloVe file whose rows cycle through a thousand vectors, and count its rows."""
    vectors = np.random.default_rng(0).normal(0, 0.4, (1000, WIDTH))
    numbers = [" ".join(f"{value:.5f}" for value in vector) for vector in vectors]
    rows = int(size / len(numbers[0]))
    with path.open("w") as file:
        file.write(f"{rows} {WIDTH}\n")
        file.writelines(f"w{row} {numbers[row % 1000]}\n" for row in range(rows))
    return rows


def load(loader: str, path: str, rows: int, count: int) -> None:
    words = [f"w{row}" for row in np.linspace(0, rows - 1, count, dtype=int)]
    if loader == "raydialog":
        from raydialog.rewards.vectors.table import word_vectors

        wall, cpu = time.perf_counter(), time.process_time()
        table = word_vectors(path, words)
    else:
        from gensim.models import KeyedVectors

        wall, cpu = time.perf_counter(), time.process_time()
        table = KeyedVectors.load_word2vec_format(path)[words]
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    np.save(f"{path}.{loader}.npy", table)
    print(json.dumps({"wall": wall, "cpu": cpu, "megabytes": megabytes}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gensims_python", nargs="?", default=sys.executable)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--words", type=int, default=20_000)
    parser.add_argument("--load", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        loader, path, rows = arguments.load
        return load(loader, path, int(rows), arguments.words)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vectors.vec")
        rows = generate(path, arguments.gigabytes * 1e9)
        print(f"{path.stat().st_size / 1e9:.2f} GB, {rows:,} rows, {arguments.words:,} kept")
        results = {}
        for loader, python in ("raydialog", sys.executable), ("gensim", arguments.gensims_python):
            command = [python, __file__, f"--words={arguments.words}", "--load", loader]
            output = subprocess.check_output([*command, str(path), str(rows)])
            results[loader] = json.loads(output)
            row = "{:10} {wall:6.1f} s wall {cpu:6.1f} s CPU {megabytes:6.0f} MB peak"
            print(row.format(loader, **results[loader]), flush=True)
        np.testing.assert_array_equal(*(np.load(f"{path}.{loader}.npy") for loader in results))
    for clock in "wall", "cpu":
        print(f"{results['gensim'][clock] / results['raydialog'][clock]:.0f}x gensim, by {clock}")


if __name__ == "__main__":
    main()
