"""What a long run has found so far, in a folder that is kept up to date."""

import collections
import re
import time


class Tally:
    def __init__(self, folder, heading):
        self._folder, self._heading, self._start = folder, heading, time.monotonic()
        self.graphs = collections.defaultdict(set)  # by verdict
        self.failures = []
        self.cpu_seconds = {}  # by process
        self._structures, self._runs = set(), 0
        self._covered, self._refusals = collections.Counter(), collections.Counter()
        folder.mkdir(parents=True, exist_ok=True)
        for old in (*folder.glob("failure-*.py"), *folder.glob("refusal-*.py")):
            old.unlink()

    def passed(self, case, report):
        if case.graph in self.graphs[report.verdict]:
            return
        self.graphs[report.verdict].add(case.graph)
        if report.refusal:
            self._refusals[reason := re.sub(r"\d+\b", "N", report.refusal)] += 1
            number = list(self._refusals).index(reason)
            self._write(f"refusal-{number}.py", f"# {report.refusal}\n\n{case.source}")
        if report.verdict == "clean":
            self._structures.add(case.structure)
            self._runs += report.runs
            self._covered.update(report.covered)

    def failed(self, failure, number=None):
        """Returns its number. A smaller form of an earlier failure takes that one's place."""
        if number is None:
            number = len(self.failures)
            self.failures.append(failure)
        self.failures[number] = failure
        trace = "".join(f"# {line}\n" for line in failure.trace.splitlines())
        self._write(f"failure-{number}.py", f"{failure}\n{trace}")
        return number

    def _write(self, name, text):
        (self._folder / name).write_text(text, encoding="utf-8")

    def progress(self):
        counts = {verdict: len(self.graphs[verdict]) for verdict in ("clean", "trivial", "refused")}
        return (
            "{clean} graphs clean, {trivial} more trivial, {refused} refused".format(**counts)
            + f", {len(self.failures)} failed, in {time.monotonic() - self._start:.0f} s"
            + f" ({sum(self.cpu_seconds.values()):.0f} CPU-seconds)"
        )

    def save(self):
        lines = [self._heading, self.progress()]
        lines.append(
            f"The clean ones have {len(self._structures)} structures and {self._runs} runs."
        )
        for kind in ("kernel", "pass", "setting", "type", "numbers", "op"):
            counts = (x for x in self._covered.most_common() if x[0].startswith(f"{kind} "))
            lines += [
                "",
                f"By {kind}: " + ", ".join(f"{k[len(kind) + 1 :]} {n}" for k, n in counts),
            ]
        lines += ["", *(f"Refused {n} times: {reason}" for reason, n in self._refusals.items())]
        for number, failure in enumerate(self.failures):
            lines.append(f"failure-{number}.py: {failure.message.splitlines()[0][:200]}")
        self._write("summary.txt", summary := "\n".join(lines) + "\n")
        self._write("clean.txt", "".join(f"{x}\n" for x in sorted(self.graphs["clean"])))
        return summary
