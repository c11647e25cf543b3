"""Prints the tables of one or more runs from their JSON files, and draws their chart."""

import argparse
from pathlib import Path

from benchmarks import chart, report, results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.redraw", description=__doc__)
    parser.add_argument(
        "json", type=Path, nargs="+", metavar="FILE", help="a later one takes precedence"
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG chart here")
    options = parser.parse_args(arguments)
    try:
        found = results.load(*options.json)
        if options.chart:
            options.chart.write_text(chart.svg(found), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(report.markdown(found))


if __name__ == "__main__":
    main()
