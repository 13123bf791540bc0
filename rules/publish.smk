# The public copies of results (docs/workflow.md). All these rules are the first, for other files.


rule publish_run:
    input:
        lambda w: GRAPH.list_publish_inputs(PUBLIC.list_run_files(w.name)),
    output:
        PUBLIC.list_run_files("{name}"),
    log:
        LOGS / "publish" / "{name}.log",
    wildcard_constraints:
        name=match_any(EXPERIMENT.runs),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        stored=subpath(input[0], parent=True),
        caption=lambda w: get_caption(w.name) if w.get("name") in PLAN.reports else "",
    shell:
        add_log(format_module_command("otter.artifacts.publish") + " {params.stored:q} {output:q}")


use rule publish_run as publish_data_report with:
    input:
        lambda w: GRAPH.list_publish_inputs([PUBLIC.data_report]),
    output:
        PUBLIC.data_report,
    log:
        LOGS / "publish" / "data_report.log",
    localrule: True


use rule publish_run as publish_scores with:
    input:
        lambda w: GRAPH.list_score_publish_inputs(w.name),
    output:
        PUBLIC.list_score_files("{name}"),
    wildcard_constraints:
        name=match_any(EXPERIMENT.list_systems(WEATHER)),
    localrule: True


use rule publish_run as publish_vrmse with:
    input:
        lambda w: GRAPH.list_score_publish_inputs(w.name),
    output:
        PUBLIC.list_score_files("{name}", task=None),
    wildcard_constraints:
        name=match_any(name for task in EXPERIMENT.tasks for name in EXPERIMENT.list_systems(task)),
    localrule: True


use rule publish_run as publish_export with:
    input:
        lambda w: GRAPH.list_publish_inputs([PUBLIC.get_export(w.name)]),
    output:
        directory(PUBLIC.get_export("{name}")),
    wildcard_constraints:
        name=match_any(EXPERIMENT.list_systems(WEATHER)),
    localrule: True


use rule publish_run as publish_table with:
    input:
        lambda w: GRAPH.list_report_publish_inputs(w.name),
    output:
        add_to_report(PUBLIC.list_table_files("{name}"), "Tables"),
    wildcard_constraints:
        name=match_any(EXPERIMENT.tables),
    localrule: True


use rule publish_run as publish_figure with:
    input:
        lambda w: GRAPH.list_report_publish_inputs(w.name),
    output:
        add_to_report(PUBLIC.list_figure_files("{name}")[:2], "Figures"),
        PUBLIC.list_figure_files("{name}")[2:],
    wildcard_constraints:
        name=match_any(name for name, figure in EXPERIMENT.figures.items() if not figure.definition.has_csv),
    localrule: True


use rule publish_run as publish_chart with:
    input:
        lambda w: GRAPH.list_report_publish_inputs(w.name),
    output:
        add_to_report(PUBLIC.list_figure_files("{name}")[:2], "Figures"),
        PUBLIC.list_figure_files("{name}", has_csv=True)[2:],
    wildcard_constraints:
        name=match_any(name for name, figure in EXPERIMENT.figures.items() if figure.definition.has_csv),
    localrule: True


use rule publish_run as publish_document with:
    input:
        lambda w: GRAPH.list_publish_inputs([PUBLIC.document]),
    output:
        PUBLIC.document,
    log:
        LOGS / "publish" / "document.log",
    localrule: True
