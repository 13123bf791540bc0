# Tables and figures, from score directories alone (docs/figures.md).

# The first page of Snakemake's report is the table of verdicts.
VERDICTS = [
    STORE.get_directory(PLAN.reports[name]).resolve() / f"{name}.rst"
    for name, table in EXPERIMENT.tables.items()
    if table.definition.judges_claims
]


report: next((str(path) for path in VERDICTS if path.exists()), "captions/unfinished.rst")


if ARTIFACTS.rivals:

    # Local, since compute nodes often have no network.
    rule rivals:
        output:
            STORE.get_marker(ARTIFACTS.rivals),
        log:
            LOGS / "rivals.log",
        localrule: True
        conda:
            ENVIRONMENT
        params:
            source=CONFIG.report.rivals,
            grid=CONFIG.report.rivals_grid,
            year=CONFIG.report.rivals_year,
            headline=lambda w: json.dumps(CONFIG.scoring.headline),
        shell:
            format_job(
                "rivals -- {params.source:q} {params.grid} {params.year} {params.headline:q} {output:q}"
            )


rule table:
    input:
        lambda w: GRAPH.list_inputs(PLAN.reports[w.name]),
    output:
        STORE.root / "outputs" / "{name}-{key}" / "provenance.json",
    log:
        LOGS / "draw" / "{name}-{key}.log",
    wildcard_constraints:
        name=match_any(EXPERIMENT.tables),
        key=r"\w+",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=lambda w: job_specs.format_argument(PLAN.draw_jobs[w.name]),
        directory=subpath(output[0], parent=True),
    shell:
        format_job("draw {params.job:q} --out {params.directory:q}")


use rule table as figure with:
    wildcard_constraints:
        name=match_any(EXPERIMENT.figures),
    localrule: True


rule document:
    input:
        lambda w: GRAPH.list_inputs(PLAN.document.spec),
    output:
        STORE.get_marker(PLAN.document.spec),
    log:
        LOGS / "draw" / "document.log",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        job=lambda w: job_specs.format_argument(PLAN.document.job),
        directory=subpath(output[0], parent=True),
        missing=lambda w: PLAN.document.missing and [*freeze_plan(PLAN), *PLAN.document.missing],
    shell:
        format_job("document {params.job:q} {params.directory:q} {params.missing:q}")


# With no output, a row is printed each time it is asked for.
for ablation, row in EXPERIMENT.comparison_reports.items():

    rule:
        name:
            f"ablation_{ablation}"
        input:
            lambda w, row=row: GRAPH.list_markers(PLAN.list_report_inputs(row)),
            GRAPH.list_public_scores(row.systems),
        log:
            LOGS / "ablation" / f"{ablation}.log",
        localrule: True
        conda:
            ENVIRONMENT
        params:
            job=lambda w, row=row: PLAN.build_draw_job(row).model_dump_json(),
        shell:
            format_job("draw {params.job:q}", planned="")
