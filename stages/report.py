"""Write the headline metrics and the report."""

from pipeline_lib.console import say
from pipeline_lib.fileio import write_json, write_text
from pipeline_lib.report.page import render
from pipeline_lib.report.results import Results
from stages.common import DATA, OUTPUTS, stage

if __name__ == "__main__":
    with stage("report") as project:
        results = Results.read(DATA, OUTPUTS, project)
        write_json(OUTPUTS / "metrics.json", results.metrics())
        write_text(OUTPUTS / "report.html", render(results, project.params))
        say(f"Videos: {OUTPUTS / 'eval/samples'}\nReport: {OUTPUTS / 'report.html'}")
